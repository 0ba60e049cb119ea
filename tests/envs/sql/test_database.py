import sqlite3
from contextlib import closing

import pytest

from tests.envs.sql.kit import PETS, asking, play

COUNT = "SELECT count(*) FROM pets"
FOREVER = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n)"
JOIN = "FROM " + ", ".join(f"pets p{n}" for n in range(40))


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


@pytest.mark.parametrize(
    ("sql", "why"),
    [
        (f"{FOREVER} SELECT max(i) FROM n", "took over 0.2 s"),
        (f"{FOREVER} SELECT i FROM n", "over 10000 rows"),
        (f"SELECT count(*) {JOIN}", "took over"),
        (f"SELECT p0.age {JOIN}", "over 10000 rows"),
        ("SELECT zeroblob(900000000)", "too big"),
        ("WITH RECURSIVE s(t) AS (SELECT 'a' UNION ALL SELECT t || t FROM s) SELECT t FROM s", "too big"),
        ("ATTACH '{folder}/new.db' AS other", "read-only"),
        ("VACUUM INTO '{folder}/copy.db'", "read-only"),
        ("DROP TABLE pets", "read-only"),
        ("WITH x AS (SELECT 1) DELETE FROM pets RETURNING name", "read-only"),
        ("UPDATE sqlite_master SET sql = ''", "may not be modified"),
        ("CREATE TEMP TABLE pets (name)", "read-only"),
        ("PRAGMA user_version = 7", "read-only"),
        ("PRAGMA query_only = OFF", "read-only"),
        ("BEGIN EXCLUSIVE", "read-only"),
        ("SELECT 1; DROP TABLE pets", "one statement"),
        ("SELECT load_extension('x')", "not allowed"),
        ("SELECT RANDOM()", "not allowed"),
        ("-- nothing", "one SELECT"),
        ("SELECT '\0'", "null character"),
        ("SELECT '\ud800'", ""),
        pytest.param("SELECT 1" + " " * 10_000, "over 10000 characters", id="long"),
    ],
)
def test_a_runaway_or_writing_query_is_an_error_and_the_file_is_unchanged(tmp_path, sql, why):
    data = asking(tmp_path, COUNT)
    before = contents(tmp_path)
    game = play(data, ("query", sql.format(folder=tmp_path)), ("query", COUNT), query_seconds=0.2)
    assert game.seen[0].startswith("Error: ") and why in game.seen[0]
    assert game.seen[1] == "count(*)\n2"
    assert contents(tmp_path) == before


def test_a_database_in_wal_mode_is_read_without_leaving_files(tmp_path):
    data = asking(tmp_path / "odd ?#% name", COUNT, f"PRAGMA journal_mode = WAL; {PETS}")
    before = contents(data.parent)
    assert play(data, ("answer", 2)).solved
    assert contents(data.parent) == before
    with closing(sqlite3.connect(data.with_name("pets.sqlite"), isolation_level=None)) as writer:
        writer.execute("INSERT INTO pets VALUES ('c', 3, 2)")
        assert play(data, ("answer", 3)).solved


def test_views_virtual_tables_and_odd_names_can_be_explored(tmp_path):
    script = f"""{PETS}
        CREATE VIEW young AS SELECT name FROM pets WHERE age < 2;
        CREATE TABLE "a ""b" ("first name" TEXT, photo BLOB);
        INSERT INTO "a ""b" VALUES ('', x'00ff');
    """
    moves = [("describe", " `PETS` "), ("sample", "young"), ("describe", 'a "b'), ("sample", 'a "b')]
    moves += [("query", "SELECT value FROM json_each('[7]')"), ("sample", "pets; DROP TABLE pets")]
    assert play(asking(tmp_path, COUNT, script), *moves).seen == [
        "name text, age int, owner int -> owners.id",
        "name\na",
        '"first name" text, photo blob',
        "first name | photo\n\"\" | x'00ff'",
        "value\n7",
        "Error: no such table: pets; DROP TABLE pets",
    ]


@pytest.mark.parametrize(
    ("sql", "lines", "last"),
    [
        (f"{FOREVER} SELECT i FROM n LIMIT 50", 51, "50"),
        (f"{FOREVER} SELECT i FROM n LIMIT 51", 7, "(cut to 5 of 51 rows)"),
        (f"{FOREVER} SELECT hex(zeroblob(100)) FROM n LIMIT 50", 27, "(cut to 25 of 50 rows)"),
        ("SELECT hex(zeroblob(9000))", 3, "(long values cut)"),
        ("SELECT " + ", ".join(["hex(zeroblob(100))"] * 30), 3, "(long values cut)"),
        ("SELECT 1 WHERE 0", 2, "(no rows)"),
    ],
    ids=range(6),
)
def test_results_are_short_and_say_when_they_were_cut(tmp_path, sql, lines, last):
    shown = play(asking(tmp_path, COUNT), ("query", sql)).seen[0]
    assert (len(shown.split("\n")), shown.split("\n")[-1]) == (lines, last)
    assert len(shown) < 6_000
