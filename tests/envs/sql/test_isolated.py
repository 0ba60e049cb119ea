import pytest

from drillyard.envs.sql.database import Database, QueryError, TooSlow
from drillyard.envs.sql.isolated import run_isolated

SCRIPT = "CREATE TABLE t (day TEXT); INSERT INTO t VALUES ('2020-02-28'), (NULL);"
ENDLESS = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n)"


def test_another_process_gives_the_same_result():
    sql = "SELECT date(day, '+2 day'), strftime('%Y', day) FROM t"
    found = run_isolated(SCRIPT, 2, sql, 5)
    assert found == Database(SCRIPT, 2).run(sql, 5) and found.rows == (("2020-03-01", "2020"), (None, None))


@pytest.mark.parametrize(
    ("sql", "why"),
    [
        (f"{ENDLESS} SELECT i || printf('%.*c', 90000, 'x') FROM n ORDER BY 1", "over 64 MB"),
        (f"WITH w(a) AS (SELECT printf('%.*c', 90000, 'x')) SELECT {'a||1,' * 1900} 1 FROM w", "over 64 MB"),
        *(
            (f"SELECT {call}", "not allowed")
            for call in ("datetime('NOW')", "date()", "strftime('%s')", "current_date")
        ),
    ],
    ids=range(6),
)
def test_memory_is_limited_and_the_clock_is_barred(sql, why):
    with pytest.raises(QueryError, match=why):
        run_isolated(SCRIPT, 20, sql, 5)


def test_a_costly_function_stops_at_the_time_limit_and_the_next_query_runs():
    costly = "ltrim(printf('%.*c', 99000, 'x'), printf('%.*c', 8000, 'y') || 'x')"
    with pytest.raises(TooSlow):
        run_isolated(SCRIPT, 0.1, f"SELECT {', '.join([costly] * 50)}", 5)
    assert run_isolated(SCRIPT, 2, "SELECT 1", 5).rows == ((1,),)
