import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from drillyard.envs.sql.answers import is_right
from drillyard.envs.sql.database import Result
from drillyard.envs.sql.display import show
from tests.envs.sql.kit import asking, play

PAIRS = [("a", 1), ("b", 2)]


@pytest.mark.parametrize("spell", [list, json.dumps, lambda rows: "\n".join(f"{a} | {b}" for a, b in rows)])
@pytest.mark.parametrize(
    ("order", "rows", "right"),
    [
        ("", [["b", 2], ["a", 1]], True),
        (" ORDER BY age", [["b", 2], ["a", 1]], False),
        (" ORDER BY age", [["a", 1], ["b", 2]], True),
        (" WHERE age IN (SELECT age FROM pets ORDER BY age) AND name != 'order by'", [["b", 2], ["a", 1]], True),
        (" UNION SELECT 'a', 1 ORDER BY 2", [["b", 2], ["a", 1]], False),
        ("", [["a", 2], ["b", 1]], False),
        ("", [["a", 1], ["b", 2], ["b", 2]], False),
        ("", [["a", 1], ["a", 1]], False),
        ("", [["a", 1]], False),
    ],
)
def test_whole_rows_and_duplicates_count_and_order_only_when_the_gold_orders(tmp_path, spell, order, rows, right):
    assert play(asking(tmp_path, f"SELECT name, age FROM pets{order}"), ("answer", spell(rows))).solved is right


@pytest.mark.parametrize("spell", [lambda value: value, json.dumps])
def test_numbers_are_equal_by_value_and_null_zero_and_empty_differ(spell):
    for one, other in [(0.1 + 0.2, 0.3), (3, 3.0)]:
        assert is_right(spell(one), [(other,)], ordered=False) and is_right(spell(other), [(one,)], ordered=False)
    for gold in (None, 0, ""):
        for answer in (None, 0, ""):
            assert is_right(spell(answer), [(gold,)], ordered=False) == (answer is gold)
            assert is_right(spell([["a", answer]]), [("a", gold)], ordered=False) == (answer is gold)


def test_text_that_is_not_utf8_is_readable_and_equal_to_itself(tmp_path):
    data = asking(tmp_path, "SELECT t FROM t", "CREATE TABLE t AS SELECT CAST(x'636166e9' AS TEXT) AS t")
    shown = play(data, ("sample", "t")).seen[0]
    assert shown == "t\ncaf\ufffd"
    assert play(data, ("answer", shown)).solved
    assert not play(data, ("answer", "caf")).solved


@pytest.mark.parametrize(
    ("gold", "right", "wrong"),
    [
        ([(1234,)], ["1234", " 1,234 ", [[1234]], "1.234e3", '"1234"', {"n": 1234}], ["1235", "1234 1234", "", []]),
        ([(2**62,)], [2**62], [2**62 + 1]),
        ([(103 / 3,)], ["34.33", 34.3333], ["34.3", "34", "34.34", "nan", "1e999"]),
        ([(0.001,)], ["1e-3"], ["0.00"]),
        ([(1,)], [True, "true"], [False, [1, 1], [1, 2]]),
        ([("007",)], ["007"], [7, "7"]),
        ([("12",)], [12, "12.0"], ["012"]),
        ([("New York",)], ["new  york", "'New York'", ["New York"]], ["York", "New York, Paris"]),
        ([("NULL",)], ['"NULL"', ["NULL"]], [None, [None]]),
        ([("a",), ("b",)], ["a, b", "b\r\na", "a | b", "['a', 'b']", [["a"], ["b"]]], ["a", "a b", "c\na\nb"]),
        ([("a, b",), ("c",)], ["a, b\nc", '"a, b", c', ["c", "a, b"]], ["a, b, c"]),
        ([("a|b", "x\ny")], ['"a|b" | "x\\ny"', ["a|b", "x\ny"]], ["a | b | x\ny"]),
        ([(1, 9)], ["1 | 9", "1, 9", "(1, 9)", {"low": 1, "high": 9}], ["9 | 1", "1"]),
        (
            PAIRS,
            [
                "name | n\na | 1\nb | 2",
                "| name | n |\n|---|---|\n| a | 1 |\n| b | 2 |",
                "```json\n[[1, 'a'], [2, 'b']]\n```",
                [{"name": "a", "n": 1}, {"n": 2, "name": "b"}],
                {"a": 1, "b": 2},
                ["a | 1", "b | 2"],
                "a,1\nb,2",
            ],
            ["a\nb", "a, 1, b, 2", "c | 3\na | 1\nb | 2", [["a", 1, 0], ["b", 2, 0]], [["a", 1], ["b"]]],
        ),
    ],
)
def test_answers_are_read_as_people_mean_them(gold, right, wrong):
    accepted = [answer for answer in right + wrong if is_right(answer, gold, ordered=False, headers=[("name", "n")])]
    assert accepted == right


TEXT = st.text(' ,|\n\t"\\[]-.019aeNUL\u2028', max_size=8) | st.sampled_from(["NULL", "None", "```"])
CELLS = st.none() | st.integers(-(2**63), 2**63 - 1) | st.floats(allow_nan=False) | TEXT


@settings(max_examples=300)
@given(st.integers(1, 3).flatmap(lambda width: st.lists(st.tuples(*[CELLS] * width), min_size=1, max_size=4)))
def test_any_rows_are_right_as_shown_and_as_json_and_wrong_with_one_more(rows):
    columns = tuple("xyz"[: len(rows[0])])
    shown = show(Result(columns=columns, rows=tuple(rows), total=len(rows)), 50)
    for answer in (shown, shown.partition("\n")[2], json.dumps(rows)):
        assert is_right(answer, rows, ordered=True, headers=[columns])
    assert not is_right([*rows, rows[0]], rows, ordered=False)


@pytest.mark.parametrize(
    "answer", ["[" * 100_000, '"' * 100_001, "9" * 100_000, "1," * 50_000, "a" * 10**6, "\0", "(...)"], ids=len
)
def test_a_huge_or_broken_answer_is_only_wrong(answer):
    assert not is_right(answer, [(1,)], ordered=False)
