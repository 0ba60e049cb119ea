"""The grammar and the schema agree, in every syntax: on generated schemas, and on those that are easy to get wrong."""

from random import Random

import pytest
from jsonschema import Draft202012Validator

from drillyard.core.episode import Reply, ToolCall
from tests.engine.grammar.test_rules import SYNTAXES, accepts, babble, grammars_for, matcher_for

pytestmark = pytest.mark.filterwarnings("error:The grammar leaves")

INTEGER, TEXT = {"type": "integer"}, {"type": "string"}
NAMED = {"Level": {"type": "integer", "minimum": 1, "maximum": 3}, "Alias": {"$ref": "#/$defs/Level"}}

# Schemas, each with a value that fits.
LEAVES = [
    (TEXT, 'a "b"\n<c>'),
    (TEXT | {"pattern": r"^[A-Z]{2}-\d{3}$"}, "AB-123"),
    (TEXT | {"pattern": "a/b"}, "xa/by"),
    (TEXT | {"pattern": r"(^yes$)|(^\d$)"}, "7"),
    (TEXT | {"minLength": 2, "maxLength": 4}, "éé"),
    (TEXT | {"pattern": r"^\d+$", "maxLength": 3}, "007"),
    (INTEGER | {"minimum": -5, "exclusiveMaximum": 40, "multipleOf": 5}, 35),
    ({"type": "number", "minimum": 0, "maximum": 1}, 0.25),
    ({"type": "boolean"}, True),
    ({"const": "only"}, "only"),
    ({"enum": ["a", 2, None, False]}, None),
    ({"type": "string", "enum": ["1", "true", 3]}, "1"),
    ({"type": ["string", "null"], "maxLength": 2}, None),
    ({"anyOf": [TEXT | {"pattern": "^[a-z]{2}$"}, {"$ref": "#/$defs/Level"}]}, 2),
    ({"$ref": "#/$defs/Alias", "minimum": 2}, 3),
    ({"allOf": [TEXT, {"maxLength": 3}]}, "12"),
    ({}, [1, "a"]),
]


def fields(rng, depth):
    members = {name: generated(rng, depth) for name in rng.sample(["a", "ab", "b_1", "type"], rng.randint(1, 3))}
    required = [name for name in members if rng.random() < 0.7]
    schema = {"type": "object", "properties": {name: s for name, (s, _) in members.items()}, "required": required}
    values = {name: value for name, (_, value) in members.items() if name in required or rng.random() < 0.5}
    return schema | {"additionalProperties": False}, values


def generated(rng, depth):
    if depth and rng.random() < 0.2:
        return fields(rng, depth - 1)
    if depth and rng.random() < 0.2:
        schema, value = generated(rng, depth - 1)
        return {"type": "array", "items": schema, "minItems": 1, "maxItems": 2}, [value]
    return rng.choice(LEAVES)


def closed(required, **properties):
    return {"type": "object", "properties": properties, "required": required, "additionalProperties": False}


SMALL = {"$ref": "#/$defs/Level"}
TRICKY = {
    "the root again": (
        closed(["n"], n=SMALL, parts={"type": "array", "items": {"$ref": "#"}, "minItems": 1, "maxItems": 1}),
        {"n": 1, "parts": [{"n": 2, "parts": [{"n": 3}]}]},
    ),
    "a sibling": (closed(["a", "b"], a=LEAVES[1][0], b={"$ref": "#/properties/a"}), {"a": "AB-123", "b": "CD-456"}),
    "definitions": (
        closed(["a"], a={"$ref": "#/definitions/A"}) | {"definitions": {"A": closed(["x"], x=SMALL)}},
        {"a": {"x": 1}},
    ),
    "a reference at the root": ({"$ref": "#/definitions/A", "definitions": {"A": closed(["x"], x=SMALL)}}, {"x": 2}),
    "all of": ({"allOf": [{"properties": {"a": SMALL}}, {"properties": {"b": SMALL}, "required": ["a"]}]}, {"a": 1}),
    "any of": ({"anyOf": [closed(["a"], a=SMALL), closed(["b"], b=LEAVES[5][0])]}, {"b": "12"}),
    "one of": (closed([], a=SMALL, b=SMALL) | {"oneOf": [{"required": ["a"]}, {"required": ["b"]}]}, {"b": 1}),
    "dependent": (closed([], a=SMALL, b=SMALL) | {"dependentRequired": {"a": ["b"]}}, {"a": 1, "b": 1}),
    "other names": (closed(["a"], a=SMALL) | {"additionalProperties": LEAVES[5][0]}, {"a": 1, "ab": "1", "z": "22"}),
    "required and not described": ({"type": "object", "required": ["a"]}, {"a": 1}),
    "forbidden": (closed([], a=False, b=SMALL), {"b": 1}),
    "required first": (closed(["b"], a=SMALL, b=SMALL), {"b": 1, "a": 2}),
}


def tool(parameters):
    return [{"type": "function", "function": {"name": "m.f", "parameters": parameters | {"$defs": NAMED}}}]


def check(name, parameters, arguments, seeds):
    """The grammar allows the valid `arguments`, and what it writes is valid."""
    (grammars, chat), tools = grammars_for(name), tool(parameters)
    validator = Draft202012Validator(tools[0]["function"]["parameters"])
    validator.validate(arguments)
    assert accepts(name, Reply(calls=(ToolCall(name="m.f", arguments=arguments),)), tools=tools), parameters
    ended = 0
    for seed in seeds:
        matcher, dialogue = matcher_for(grammars, chat, tools, several=False)
        tokens = babble(matcher, chat, Random(seed), 330)
        if tokens[-1] == chat.end_id:  # Random text seldom stumbles on a pattern that has no anchor.
            (made,) = dialogue.parse(tokens)[0].calls
            assert made.error is None and validator.is_valid(made.arguments), (parameters, made)
            ended += 1
    return ended


@pytest.mark.parametrize("name", SYNTAXES)
def test_the_grammar_agrees_with_generated_schemas(name):
    assert sum(check(name, *fields(Random(seed), 2), [seed]) for seed in range(24)) > 18


@pytest.mark.parametrize("name", SYNTAXES)
def test_each_kind_of_value_is_held_to_its_schema(name):
    assert sum(check(name, closed(["a"], a=schema), {"a": value}, range(2)) for schema, value in LEAVES) > 30


@pytest.mark.parametrize("name", SYNTAXES)
@pytest.mark.parametrize("case", TRICKY)
def test_references_and_rules_across_arguments_are_held(name, case):
    assert check(name, *TRICKY[case], range(2)) == 2


@pytest.mark.parametrize("name", SYNTAXES)
def test_a_call_whose_end_is_hard_to_find_is_not_traded_for_another(name):
    grammars, chat = grammars_for(name)
    tools, code = tool(closed([], code=TEXT | {"pattern": r"^\d{12}$"})), "123456789012"
    matcher, dialogue = matcher_for(grammars, chat, tools)
    text = dialogue.spelled(Reply(calls=(ToolCall(name="m.f", arguments={"code": code}),)))
    tokens = dialogue._boundaries.renderer.vocabulary.encode(text)
    assert [matcher.take(token, 200 - place) for place, token in enumerate(tokens)] == tokens


@pytest.mark.parametrize("name", SYNTAXES)
@pytest.mark.parametrize("rule", [{"format": "rank"}, {"not": {"const": 1}}])
def test_a_rule_that_cannot_be_expressed_leaves_the_others_held(name, rule):
    tools = tool(closed(["a"], a=TEXT | {"maxLength": 2} | rule))
    short, long = (Reply(calls=(ToolCall(name="m.f", arguments={"a": text}),)) for text in ("ab", "abc"))
    grammars_for(name)[0]._told.clear()
    with pytest.warns(UserWarning, match="leaves the argument a of m.f free"):
        assert accepts(name, short, tools=tools) and not accepts(name, long, tools=tools)
