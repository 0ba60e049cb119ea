"""From a typed method to a schema and a check on arguments."""

import json
import math
import threading
from dataclasses import dataclass
from enum import Enum
from random import Random
from typing import Annotated, Any, Literal

import pytest
from pydantic import BaseModel, Field

from drillyard.core.errors import InputError
from drillyard.envs.base import Env, tools_of
from drillyard.envs.tools import BadCall, marked_tools, tool


class Size(Enum):
    SMALL = "small"
    LARGE = "large"


class Address(BaseModel):
    street: str
    floor: int


class Shop(Env):
    @tool
    def order(self, item: str, count: int = 1) -> str:
        """Order an item.

        Args:
            item: Its name.
        """
        return f"{count} {item}"

    @tool(timeout=5)
    async def ship(self, to: Address, size: Size, speed: Literal["slow", "fast"], tags: list[str], note: str | None):
        """Send the order."""

    @tool
    def rate(self, stars: Annotated[int, Field(ge=0, le=9, description="How good it was.")]): ...

    @tool
    def save(self, json: str, schema: int, model_config: bool, untyped, *rest, **more): ...

    def restock(self): ...


class Outlet(Shop):
    def order(self, item: str) -> str:
        return "sold out"


@pytest.fixture
def tools():
    return marked_tools(Shop())


def test_tools_are_the_marked_methods_in_the_order_written(tools):
    assert {name: tool.timeout for name, tool in tools.items()} == {
        "order": None,
        "ship": 5,
        "rate": None,
        "save": None,
    }
    assert list(tools) == ["order", "ship", "rate", "save"]


def test_the_schema_holds_the_hints_and_the_docstring_and_nothing_else(tools):
    properties = {"item": {"type": "string", "description": "Its name."}, "count": {"type": "integer", "default": 1}}
    assert tools["order"].schema() == {
        "type": "function",
        "function": {
            "name": "order",
            "description": "Order an item.",
            "parameters": {"type": "object", "properties": properties, "required": ["item"]},
        },
    }


def test_an_annotated_argument_keeps_its_description_and_limits(tools):
    expected = {"type": "integer", "minimum": 0, "maximum": 9, "description": "How good it was."}
    assert tools["rate"].parameters["properties"]["stars"] == expected
    with pytest.raises(BadCall, match="stars"):
        tools["rate"].check({"stars": 10})


def test_an_override_is_still_a_tool_and_keeps_its_place_and_description():
    name, order = next(iter(marked_tools(Outlet()).items()))
    assert (name, order.description, order.run(item="tea")) == ("order", "Order an item.", "sold out")
    assert list(order.parameters["properties"]) == ["item"]


def test_a_tool_runs_on_its_own_environment():
    first, second = Shop(), Shop()
    assert marked_tools(first)["order"].run.__self__ is first
    assert marked_tools(second)["order"].run.__self__ is second


def test_an_argument_may_have_a_name_that_pydantic_reserves(tools):
    arguments = {"json": "a", "schema": 1, "model_config": True, "untyped": "b"}
    assert tools["save"].check(arguments) == arguments
    assert tools["save"].parameters["required"] == list(arguments)


def test_a_hint_that_json_cannot_hold_names_the_tool():
    class Odd(Env):
        @tool
        def wait(self, event: threading.Event): ...

    with pytest.raises(InputError, match=r"Odd\.wait"):
        marked_tools(Odd())


@pytest.mark.parametrize(
    ("arguments", "why"),
    [
        ({}, "missing argument item"),
        ([], "must be an object"),
        ("[]", "must be an object"),
        ('{"item": ', "not valid JSON"),
        pytest.param("[" * 100_000, "not valid JSON", id="deep"),
        ({"item": ["tea"]}, "item: Input should be a valid string"),
        ({"item": None}, "item: Input should be a valid string"),
        ({"item": "tea", "count": 1.5}, "count: Input should be a valid integer"),
        ({"item": "tea", "self": 1}, "unknown argument self"),
        ({"item": "tea", "argument_count": 2}, "unknown argument argument_count"),
        ({"item": "tea", "x" * 5000: 1}, "unknown argument"),
    ],
)
def test_bad_arguments_get_a_short_reason(tools, arguments, why):
    with pytest.raises(BadCall, match=why) as caught:
        tools["order"].check(arguments)
    assert len(str(caught.value)) < 100


def test_values_are_cast_to_their_hints(tools):
    assert tools["order"].check({"item": 42, "count": "3"}) == {"item": "42", "count": 3}
    sent = {"to": {"street": "High", "floor": "2"}, "size": "large", "speed": "fast", "tags": [1], "note": None}
    assert tools["ship"].check(sent) == sent | {
        "to": Address(street="High", floor=2),
        "size": Size.LARGE,
        "tags": ["1"],
    }


def test_a_json_string_is_decoded_exactly_once(tools):
    arguments = {"item": '{"looks": "like JSON"}'}
    assert tools["order"].check(json.dumps(arguments)) == arguments
    with pytest.raises(BadCall, match="must be an object"):
        tools["order"].check(json.dumps(json.dumps(arguments)))


def test_an_omitted_argument_takes_the_methods_default(tools):
    assert tools["order"].run(**tools["order"].check({"item": "tea"})) == "1 tea"


def test_the_default_random_player_fills_enums_and_nested_objects(tools):
    script = Shop().random(Random(0))
    shipments = [arguments for name, arguments in (next(script) for _ in range(100)) if name == "ship"]
    assert {tools["ship"].check(arguments)["size"] for arguments in shipments} == set(Size)


@pytest.mark.parametrize(
    "limits",
    [{"minimum": 1, "maximum": 3}, {"exclusiveMinimum": 1999}, {"maximum": -4}, {"minimum": 0.25, "maximum": 0.5}],
)
def test_the_default_random_player_keeps_a_number_within_its_limits(limits):
    env = Env()
    env.offer(
        [
            {
                "name": "f",
                "parameters": {"type": "object", "properties": {"n": {"type": "number"} | limits}, "required": ["n"]},
            }
        ]
    )
    script = env.random(Random(0))
    assert all(tools_of(env)["f"].check(next(script)[1]) for _ in range(30))


class Weight(BaseModel):
    kilos: float
    most: float = math.inf


@dataclass
class Length:
    metres: float
    most: float = math.inf


@pytest.mark.parametrize("bad", ["nan", "inf", "-Infinity", "1e999", math.nan])
def test_a_number_that_is_not_finite_is_a_malformed_call_at_any_depth(bad):
    class Scales(Env):
        @tool
        def weigh(self, x: float, xs: list[float], w: Weight, n: Length, extra: Any, most: float = math.inf): ...

    def arguments(number):
        return {
            "x": number,
            "xs": [number],
            "w": {"kilos": number},
            "n": {"metres": number},
            "extra": {"a": float(number)},
        }

    check = marked_tools(Scales())["weigh"].check
    assert check(arguments("1.5"))["x"] == 1.5
    for name, value in arguments(bad).items():
        with pytest.raises(BadCall, match=f"{name}: .*finite"):
            check(arguments(1) | {name: value})
