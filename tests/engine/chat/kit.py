"""Real templates on small tokenizers, and a conversation to put through them."""

import re
from functools import cache
from importlib.util import find_spec
from pathlib import Path

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast

from drillyard.core.episode import Reply, ToolCall
from drillyard.engine.chat.format import ChatFormat

TEMPLATES = Path(find_spec("trl").origin).parent / "chat_templates"

# As in the real tokenizers, these are tokens but not special ones.
_TAGS = ["<think>", "</think>", "<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>"]
_CONTROL = re.compile(r"<[|\uff5c][^\s<>'\"]+>|<\w+\|>|<\w+_of_\w+>|</assistant>|\[/?[A-Z_]{4,}\]")


def schema(name, description="", required=(), /, **properties):
    parameters = {"type": "object", "properties": properties, "required": list(required)}
    return {"type": "function", "function": {"name": name, "description": description, "parameters": parameters}}


def call(name, /, **arguments):
    return ToolCall(name=name, arguments=arguments)


def user(text):
    return {"role": "user", "content": text}


def result(text):
    return {"role": "tool", "name": "search", "content": text}


TOOLS = [
    schema("search", "Find a page.", ["query"], query={"type": "string"}, limit={"type": "integer"}),
    schema("finish", "End the task."),
]
OPENING = [{"role": "system", "content": "Be brief."}, user("Where is the café?")]
TURNS = [
    (Reply(calls=(call("search", query='café "日本"', limit=3),)), [result("Page 7")]),
    (Reply(text="Which one?"), [user("The old one.")]),
    (Reply(calls=(call("finish"),)), [result("Done")]),
]
CONVERSATION = [*OPENING, *(message for reply, results in TURNS for message in (reply.message(), *results))]


def source(name):
    return (TEMPLATES / f"{name}.jinja").read_text(encoding="utf-8")


def tokenizer_for(template, *, eos="</s>", adds_bos=True):
    """One token a byte, plus the control tokens that `template` spells."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    core = Tokenizer(models.BPE({character: index for index, character in enumerate(alphabet)}, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    core.add_special_tokens(["<s>", "</s>", *sorted(set(_CONTROL.findall(template or "")))])
    core.add_tokens(_TAGS)
    if adds_bos:
        core.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 256)])
    return PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<s>", eos_token=eos, chat_template=template)


@cache
def load(name):
    """The format and tokenizer for one of trl's templates, or for a model with none. `NAME:compact` sets the syntax."""
    name, _, tool_format = (name or "").partition(":")
    tokenizer = tokenizer_for(source(name) if name else None)
    return ChatFormat(tokenizer, tool_format=tool_format or "auto"), tokenizer


def encode(tokenizer, text):
    return tokenizer.encode(text, add_special_tokens=False)


def parse(name, text, *, tools=TOOLS, cut=False):
    chat, tokenizer = load(name)
    return chat.dialogue(tools).parse(encode(tokenizer, text) + ([] if cut else [tokenizer.eos_token_id]))[0]


def written(dialogue, reply):
    """The tokens that a model would sample for `reply`."""
    tokens, own = dialogue.demonstration([user("?"), reply.message()])
    return tokens[own.index(True) :]


def stock(tokenizer, messages, **options):
    return tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False, **options)
