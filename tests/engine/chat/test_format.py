import subprocess
import sys

import pytest
from trl import chat_template_utils

from drillyard.core.episode import Reply
from drillyard.core.errors import InputError
from drillyard.engine.chat.format import ChatFormat
from tests.engine.chat.kit import (
    CONVERSATION,
    OPENING,
    TEMPLATES,
    TOOLS,
    TURNS,
    encode,
    load,
    source,
    stock,
    tokenizer_for,
    user,
    written,
)

# The `_training` files repeat the others with generation tags added, so a few stand for them all.
NAMES = sorted(path.stem for path in TEMPLATES.glob("*.jinja") if not path.stem.endswith("_training"))
NAMES += ["qwen3_training", "llama3_1_training", "smollm2_training"]


@pytest.mark.parametrize("name", [*NAMES, None])
@pytest.mark.slow
def test_every_template_gives_a_working_dialogue(name):
    chat, tokenizer = load(name)
    dialogue = chat.dialogue(TOOLS)
    tokens = dialogue.open(OPENING)
    assert tokens == stock(tokenizer, OPENING, tools=TOOLS, chat_template=chat.template)
    assert all(text in tokenizer.decode(tokens) for text in ("Be brief.", "café", "Find a page."))
    own, following = [False] * len(tokens), []
    for reply, results in TURNS:
        sampled = written(dialogue, reply)
        assert [token for token in sampled if token in chat.stop_ids] == sampled[-1:]
        assert dialogue.parse(sampled)[0] == reply
        tokens += following + sampled
        own += [False] * len(following) + [True] * len(sampled)
        following = dialogue.follow(sampled, reply, results)
        assert following[0] not in chat.stop_ids
        assert tokenizer.decode(following).count(results[0]["content"]) == 1
    assert dialogue.demonstration(CONVERSATION) == (tokens, own)


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("qwen2_5", "own chat template with its <tool_call> JSON"),
        ("qwen3", "own chat template with its <tool_call> JSON"),
        ("qwen3_coder", "own chat template with its <tool_call> XML"),
        ("qwen3_5_think", "own chat template with its <tool_call> XML"),
        ("llama3_1", "own chat template with its Llama JSON"),
        ("llama3_2", "own chat template with its Llama JSON"),
        ("qwen3:auto-compact", "own chat template with its <tool_call> JSON"),
        ("smollm2:auto-compact", "own chat template with compact"),
        *((name, "template with <tool_call> JSON") for name in ("smollm2", "gemma", "mistral", "smolvlm", "gptoss")),
        (None, "plain User/Assistant template with <tool_call> JSON tool calls, because the model has no chat"),
    ],
)
def test_the_format_is_stated(name, words):
    assert words in load(name)[0].description


def test_a_template_with_no_end_of_turn_token_gives_way_to_the_plain_one():
    tokenizer = tokenizer_for("{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}")
    chat = ChatFormat(tokenizer)
    assert "has no end-of-turn token" in chat.description
    tokens, _ = chat.dialogue([]).demonstration([user("Hi"), Reply(text="Hello").message()])
    assert tokenizer.decode(tokens) == "<s>User:\nHi\nAssistant:\nHello</s>"


def test_compact_calls_and_another_template_can_be_asked_for():
    tokenizer = tokenizer_for(source("qwen2_5"))
    prompt = tokenizer.decode(ChatFormat(tokenizer, tool_format="compact").dialogue(TOOLS).open(OPENING))
    assert "finish(): End the task." in prompt and "<tools>" not in prompt
    assert "the given chat template with <tool_call>" in ChatFormat(tokenizer, template=source("smollm2")).description


def test_named_templates_prefer_the_one_for_tools():
    tokenizer = tokenizer_for(source("qwen2_5"))
    tokenizer.chat_template = {"default": source("smollm2"), "tool_use": source("qwen2_5")}
    assert ChatFormat(tokenizer).template == source("qwen2_5")


@pytest.mark.parametrize("name", ["smollm2", "smollm2:compact", "qwen3:compact", "llama3_2", "gemma", "gptoss", None])
def test_an_exported_template_loads_as_the_same_format(name):
    chat, tokenizer = load(name)
    again = ChatFormat(tokenizer, template=chat.template)
    assert again.dialogue(TOOLS).demonstration(CONVERSATION) == chat.dialogue(TOOLS).demonstration(CONVERSATION)


@pytest.mark.parametrize(("old", "new"), [("compact", "hermes"), ("hermes", "compact")])
def test_an_export_changes_its_syntax_when_asked_and_keeps_its_template(old, new):
    exported, tokenizer = load(f"smollm2:{old}")
    assert (
        ChatFormat(tokenizer, template=exported.template, tool_format=new).template
        == load(f"smollm2:{new}")[0].template
    )


def test_every_end_of_turn_id_stops_and_none_is_doubled():
    tokenizer = tokenizer_for(source("llama3_1"))
    eos, eot, eom = tokenizer.convert_tokens_to_ids(["</s>", "<|eot_id|>", "<|eom_id|>"])
    tokenizer.pad_token = "<|eot_id|>"
    chat = ChatFormat(tokenizer, stop_ids=[eom])
    assert chat.stop_ids == {eos, eot, eom}
    dialogue, said = chat.dialogue(TOOLS), encode(tokenizer, "Yes")
    following = dialogue.follow([*said, eot], Reply(text="Yes"), [user("Go on")])
    for stop in chat.stop_ids:
        assert dialogue.parse([*said, stop]) == (Reply(text="Yes"), "Yes")
        assert dialogue.follow([*said, stop], Reply(text="Yes"), [user("Go on")]) == following
    assert dialogue.follow(said, Reply(text="Yes"), [user("Go on")]) == [eot, *following]
    tokens, own = dialogue.demonstration(CONVERSATION)
    assert tokens[-1] == eot and own[-1]


def test_a_reply_wrapped_in_control_tokens_ends_at_the_known_stop():
    tokenizer = tokenizer_for(source("cohere2"), eos="<|END_OF_TURN_TOKEN|>")
    chat = ChatFormat(tokenizer)
    dialogue = chat.dialogue(TOOLS)
    sampled = written(dialogue, Reply(text="Yes"))
    assert chat.stop_ids == {tokenizer.eos_token_id}
    assert tokenizer.decode(sampled).endswith("Yes<|END_RESPONSE|><|END_OF_TURN_TOKEN|>")
    assert dialogue.parse(sampled)[0] == Reply(text="Yes")


@pytest.mark.parametrize("name", ["llama3_1", "gemma", "mistral", None])
def test_one_bos(name):
    chat, tokenizer = load(name)
    assert tokenizer.encode("a")[0] == tokenizer.bos_token_id
    tokens, _ = chat.dialogue(TOOLS).demonstration(CONVERSATION)
    assert tokens[0] == tokenizer.bos_token_id and tokens.count(tokens[0]) == 1


def test_no_bos_for_a_base_model_that_uses_none():
    tokenizer = tokenizer_for(None, adds_bos=False)
    assert tokenizer.bos_token_id not in ChatFormat(tokenizer).dialogue(TOOLS).open(OPENING)


@pytest.mark.parametrize(("name", "date"), [("llama3_2", "26 Jul 2024"), ("gptoss", "2024-07-26")])
def test_prompts_do_not_change_by_day(name, date):
    chat, tokenizer = load(name)
    assert date in tokenizer.decode(chat.dialogue([]).open(OPENING))


def test_an_exported_template_keeps_its_defaults_until_a_recipe_replaces_them():
    tokenizer, template = load("llama3_2")[1], None
    for given, date in (("1 May", "1 May"), (None, "1 May"), ("2 May", "2 May"), ("1 May", "1 May")):
        chat = ChatFormat(tokenizer, template=template, template_kwargs={"date_string": given} if given else {})
        assert date in tokenizer.decode(chat.dialogue([]).open(OPENING))
        template = chat.template


def test_a_tasks_arguments_override_the_recipes_which_are_exported():
    tokenizer = tokenizer_for(source("qwen3"))
    chat = ChatFormat(tokenizer, template_kwargs={"enable_thinking": False})
    assert chat.dialogue(TOOLS).open(OPENING) == stock(tokenizer, OPENING, tools=TOOLS, enable_thinking=False)
    assert chat.dialogue(TOOLS).open(OPENING) == stock(tokenizer, OPENING, tools=TOOLS, chat_template=chat.template)
    assert chat.dialogue(TOOLS, {"enable_thinking": True}).open(OPENING) == stock(tokenizer, OPENING, tools=TOOLS)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"template": "{% for m in messages %}"}, "chat template failed"),
        ({"template": "{{ raise_exception('no messages today') }}"}, "no messages today"),
        ({"template": "chatml.jinja"}, "must be Jinja text"),
        ({"tool_format": "compat"}, "Did you mean 'compact'"),
        ({"template_kwargs": {"tokenize": False}}, "cannot set 'tokenize'"),
        ({"template_kwargs": "fast"}, "must be a table"),
    ],
)
def test_bad_settings_fail_at_construction(options, words):
    with pytest.raises(InputError, match=words):
        ChatFormat(load("smollm2")[1], **options)


def test_a_model_that_cannot_end_a_turn_is_refused():
    with pytest.raises(InputError, match="No token can end a turn"):
        ChatFormat(tokenizer_for(None, eos=None))


def test_importing_chat_loads_neither_torch_nor_transformers():
    code = "import sys, drillyard.engine.chat.format; sys.exit('torch' in sys.modules or 'transformers' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@pytest.mark.parametrize(("name", "eos"), [("lfm2_2_5", "<|im_end|>"), ("laguna", "</assistant>")])
def test_a_response_template_reads_a_syntax_that_has_no_reader_of_ours(name, eos):
    tokenizer = tokenizer_for(source(name), eos=eos)
    tokenizer.response_template = getattr(chat_template_utils, f"{name}_template")
    assert "with <tool_call> JSON" in ChatFormat(tokenizer).description
    chat = ChatFormat(tokenizer, response_template=True)
    assert "response template" in chat.description
    dialogue = chat.dialogue(TOOLS)
    for reply, _ in TURNS:
        assert dialogue.parse(written(dialogue, reply))[0] == reply
    cut = written(dialogue, TURNS[0][0])[:-12]
    assert not any(
        call.error is None and call.arguments == TURNS[0][0].calls[0].arguments for call in dialogue.parse(cut)[0].calls
    )
