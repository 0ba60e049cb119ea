from functools import cache
from random import Random

import pytest

from drillyard.core.episode import Reply
from drillyard.core.errors import InputError
from drillyard.engine.chat.format import ChatFormat
from drillyard.engine.grammar.grammars import Grammars
from drillyard.engine.grammar.layout import measure_layout
from tests.engine.chat.kit import TOOLS, call, encode, load, schema, written

# One for each syntax, and for each way in which a template wraps a turn.
TEMPLATES = [
    "smollm2",
    "smollm2:compact",
    "cohere2",
    "cohere2:compact",
    "qwen2_5",
    "qwen3",
    "qwen3_thinking_2507",
    "qwen3_coder",
    "qwen3_5_think",
    "nemotron_3_nano",
    "llama3_1",
    "glm4moe",
    "glm5_1",
    "gptoss",
    "laguna",
    "mistral",
    "deepseekv3",
]
SYNTAXES = ["smollm2", "smollm2:compact", "qwen2_5", "qwen3_coder", "llama3_1"]
RICH = schema(
    "book",
    "",
    ["seat", "people"],
    note={"anyOf": [{"type": "string"}, {"type": "null"}]},
    seat={"$ref": "#/$defs/ServerSession"},
    people={"type": "array", "items": {"$ref": "#/$defs/ServerSession"}, "minItems": 1},
    price={"type": "number", "minimum": 1},
)
RICH["function"]["parameters"]["$defs"] = {"ServerSession": {"type": "string", "enum": ["aisle", "window"]}}
ALL = [*TOOLS, RICH]


@cache
def grammars_for(name):
    chat, tokenizer = load(name)
    return Grammars(tokenizer, chat, len(tokenizer)), chat


def matcher_for(grammars, chat, tools=ALL, replies=False, calls=None, **options):
    dialogue = chat.dialogue(tools)
    return grammars.matcher(
        measure_layout(dialogue), calls or grammars.calls(tools), replies=replies, **options
    ), dialogue


def accepts(name, reply, **options):
    matcher, dialogue = matcher_for(*grammars_for(name), **options)
    tokens = written(dialogue, reply)
    sets = matcher.allowed(tokens[:-1])
    return len(sets) == len(tokens) and tokens[-1] in sets[-1]


def babble(matcher, chat, rng, room):
    """Random allowed tokens, after leaving any reasoning at once."""
    tokens, end_think = [], chat.dialogue([])._boundaries.renderer.vocabulary.encode("</think>")[0]
    while len(tokens) < room and chat.end_id not in tokens:
        allowed = matcher.allowed()[0]
        token = end_think if end_think in allowed else int(rng.choice(allowed.ids()))
        tokens.append(matcher.take(token, room - len(tokens)))
    return tokens


@pytest.mark.parametrize("replies", [False, True])
@pytest.mark.parametrize("name", TEMPLATES)
def test_what_the_template_writes_is_allowed_and_a_call_that_breaks_its_schema_is_not(name, replies):
    good = [
        call("finish"),
        call("search", query='café "日本"\nline'),
        call("search", query="", limit=-3),
        call("book", seat="aisle", people=["window", "aisle"], price=2.5),
    ]
    bad = [call("search"), call("search", query="a", limit="b"), call("book", seat="roof", people=["aisle"])]
    assert [accepts(name, Reply(calls=(one,)), replies=replies) for one in good + bad] == [True] * 4 + [False] * 3
    assert accepts(name, Reply(text="Which one?\nTell me."), replies=replies) == replies
    assert accepts(name, Reply(text="Let me see.", calls=(good[1],)), replies=True)


@pytest.mark.parametrize("name", ["qwen3", "qwen3_thinking_2507", "qwen3_5_think", "deepseekv3"])
def test_reasoning_is_free(name):
    reply = Reply(reasoning='Maybe search(1), or {"name"', calls=(call("finish"),))
    assert "Maybe" in grammars_for(name)[1].dialogue(ALL).spelled(reply) and accepts(name, reply)


@pytest.mark.parametrize("name", TEMPLATES)
def test_random_tokens_make_a_sound_call_that_closes_within_the_turn(name):
    grammars, chat = grammars_for(name)
    names = set()
    for seed in range(12):
        matcher, dialogue = matcher_for(grammars, chat)
        tokens = babble(matcher, chat, Random(seed), 170)
        (made, *_) = dialogue.parse(tokens)[0].calls
        required = next(t["function"] for t in ALL if t["function"]["name"] == made.name)["parameters"]["required"]
        assert tokens[-1] == chat.end_id and made.error is None and set(required) <= made.arguments.keys()
        names.add(made.name)
    assert len(names) == 3


@pytest.mark.parametrize("replies", [False, True])
@pytest.mark.parametrize("name", TEMPLATES)
def test_a_turn_may_have_several_calls_unless_it_is_held_to_one(name, replies):
    reply = Reply(calls=(call("search", query="a"), call("finish"), call("search", query="b", limit=1)))
    assert accepts(name, reply, replies=replies)
    assert not accepts(name, reply, replies=replies, several=False)


@pytest.mark.parametrize("name", SYNTAXES)
def test_a_second_call_that_would_not_fit_is_not_begun(name):
    grammars, chat = grammars_for(name)
    matcher, dialogue = matcher_for(grammars, chat)
    one, two = (written(dialogue, Reply(calls=(call("finish"),) * count)) for count in (1, 2))
    room = len(one) + 4
    assert [matcher.take(token, room - place) for place, token in enumerate(two[: len(one)])] == one


@pytest.mark.parametrize("tools", [[], TOOLS])
@pytest.mark.parametrize("name", SYNTAXES)
def test_a_reply_can_be_held_to_a_json_schema(name, tools):
    options = {"tools": tools, "replies": True, "json_reply": {"type": "object", "required": ["a"]}}
    texts = ['{"a": 1}', '{"b": 1}', 'Here: {"a": 1}']
    assert [accepts(name, Reply(text=text), **options) for text in texts] == [True, False, False]
    assert accepts(name, Reply(calls=(call("finish"),)), **options) == bool(tools)
    with pytest.raises(InputError, match="uniqueItems"):
        accepts(name, Reply(), **options | {"json_reply": {"uniqueItems": True}})


PIECES = ["\n", "\n", "\n", " ", "\xa0", "Hi", "é", "; ", "```", "```\n", "~~~\n", "<think>", "</think>", "[", "}"]
PIECES += ["search(", "fly(", "to=1", ")", "fly()", '{"name": "', "fly", "search", '", "arguments": {}}', '{"type"']
PIECES += ["<tool_call>", "</tool_call>", "<function=fly>", "<|python_tag|>", "```python\nsearch(1)\n```\n"]


@pytest.mark.parametrize("name", SYNTAXES)
def test_a_free_reply_is_never_read_as_a_call(name):
    """Pieces of calls are tried at random, spelled in bytes, and kept where the grammar allows them."""
    (grammars, chat), tokenizer = grammars_for(name), load(name)[1]
    tools = [*TOOLS, schema("only")]
    texts = set()
    for seed in range(60):
        matcher, dialogue = matcher_for(grammars, chat, tools, True, {"only": grammars.calls(tools)["only"]})
        tokens = []
        for piece in Random(seed).choices(PIECES, k=12):
            more = [token for character in piece for token in encode(tokenizer, character)]
            sets = matcher.allowed(more)
            if len(sets) > len(more) and sets[-1].size > 100:
                tokens += [matcher.take(token, 999) for token in more]
                if chat.end_id in sets[-1]:
                    reply, raw = dialogue.parse([*tokens, chat.end_id])
                    assert not reply.calls, raw
                    texts.add(raw)
    assert len(texts) > 200 and any("search(1)" in text for text in texts)


def test_with_a_real_tokenizer_fixed_text_is_forced_in_its_usual_tokens(qwen3):
    chat = ChatFormat(qwen3, template_kwargs={"enable_thinking": False})
    matcher, dialogue = matcher_for(Grammars(qwen3, chat, len(qwen3) + 7), chat, TOOLS, several=False)
    tokens = written(dialogue, Reply(calls=(call("finish"),)))
    sets = matcher.allowed(tokens[:-1])
    assert [token in allowed for token, allowed in zip(tokens, sets, strict=True)] == [True] * len(tokens)
    assert [qwen3.decode(allowed.ids()) for allowed in sets if allowed.size > 1] == ["searchfinish"]


def test_an_argument_that_no_grammar_can_hold_is_free_with_one_message():
    tools = [schema("f", "", ["a", "b"], a={"not": {"const": 1}}, b={"type": "integer"})]
    with pytest.warns(UserWarning, match="leaves the argument a of f free") as told:
        assert accepts("smollm2", Reply(calls=(call("f", a={"x": [None]}, b=1),)), tools=tools)
        assert not accepts("smollm2", Reply(calls=(call("f", a=2, b="x"),)), tools=tools)
    assert len(told) == 1


@pytest.mark.parametrize("name", ["smollm2", "smollm2:compact", "qwen2_5", "qwen3_coder"])
def test_a_tool_with_no_fixed_arguments_takes_any(name):
    tools = [{"type": "function", "function": {"name": "f", "parameters": {"additionalProperties": True}}}]
    assert accepts(name, Reply(calls=(call("f", a="x", b=2),)), tools=tools)
