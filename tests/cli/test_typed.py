import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from drillyard import Env, tool
from drillyard.cli.play.typed import read_typed, unfinished
from drillyard.core.episode import Reply, ToolCall
from drillyard.envs.base import tools_of
from drillyard.envs.tools import BadCall

CODE = 'def f():\n    """Doc."""\n\n    return "\\n"'


class Desk(Env):
    @tool
    def post(self, channel: str, text: str) -> str: ...

    @tool
    def add(self, start: int, more: list[int]) -> str: ...

    @tool
    def query(self, sql: str) -> str: ...

    @tool
    def finish(self) -> str: ...


TOOLS = tools_of(Desk())
LONE = {"query": TOOLS["query"]}


def called(name, **arguments):
    return Reply(calls=(ToolCall(name=name, arguments=arguments),))


@pytest.mark.parametrize(
    ("text", "reply"),
    [
        ('post(channel="#a", text="b, c")', called("post", channel="#a", text="b, c")),
        ("post #a it's  T-19", called("post", channel="#a", text="it's  T-19")),
        ('post "a b" "c"', called("post", channel="a b", text="c")),
        ("post text=007 channel=x", called("post", channel="x", text="007")),
        ("add 1 [2, 3]", called("add", start=1, more=[2, 3])),
        ("""query "a" = 'b' or x=(1)""", called("query", sql=""""a" = 'b' or x=(1)""")),
        ("query (select 1)", called("query", sql="(select 1)")),
        (" finish ", called("finish")),
        ("finish()", called("finish")),
        (f"post #a ```python\n{CODE}\n```", called("post", channel="#a", text=CODE)),
        ('query(sql="""a\nb""")', called("query", sql="a\nb")),
    ],
)
def test_ways_to_type_a_call(text, reply):
    assert read_typed(text, TOOLS, takes_replies=False) == reply


@pytest.mark.parametrize(
    ("text", "value"),
    [("a b", "a b"), ("query", "query"), ("query a", "a"), ("f(1)", "f(1)"), (f"```\n{CODE}\n```", CODE)],
)
def test_a_bare_value_goes_to_the_only_tool(text, value):
    assert read_typed(text, LONE, takes_replies=False) == called("query", sql=value)


def test_other_text_is_a_reply_where_those_are_taken():
    assert read_typed("hello", LONE, takes_replies=True) == Reply(text="hello")
    assert read_typed("```\nquery this\n```", LONE, takes_replies=True) == Reply(text="query this")
    assert read_typed("query a", LONE, takes_replies=True) == called("query", sql="a")


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("pots a b", "Did you mean 'post'?"),
        ("post a", "post(channel, text): missing argument text"),
        ("add x []", "start: Input should be a valid integer"),
        ("finish now", "too many arguments"),
        ('query("a"', "does not end with )"),
    ],
)
def test_slips_are_explained(text, complaint):
    with pytest.raises(BadCall, match=re.escape(complaint)):
        read_typed(text, TOOLS, takes_replies=False)


@pytest.mark.parametrize("whole", [f"query ```\n{CODE}\n```", "````\n```\n````", 'query(sql="""a\n\nb""")', "a"])
def test_an_entry_ends_on_its_last_line(whole):
    lines = whole.split("\n")
    states = [unfinished("\n".join(lines[: count + 1])) for count in range(len(lines))]
    assert states == [True] * (len(lines) - 1) + [False]


@given(st.sampled_from([*TOOLS, ""]), st.text("()[]=\"'`\\\n ,a1"))
def test_whatever_is_typed_is_a_call_that_runs_or_a_complaint(name, rest):
    try:
        [call] = read_typed(name + rest, TOOLS, takes_replies=False).calls
    except BadCall as error:
        assert str(error)
    else:
        assert TOOLS[call.name].check(call.arguments).keys() == call.arguments.keys()
