import json
import re

import pytest

from drillyard.core.errors import InputError
from drillyard.envs.sql import catalog, vetting
from drillyard.envs.sql.env import Sql
from drillyard.pipeline.load import load_recipe
from drillyard.pipeline.preflight import check_inputs
from tests.envs.sql.kit import PETS, asking, make_database, play, write_questions

COUNT = "SELECT count(*) FROM pets"


@pytest.fixture
def spider(tmp_path):
    for name in "abcde":
        make_database(tmp_path / "database" / name / f"{name}.sqlite")
    write_questions(tmp_path / "train_spider.json", *((text, COUNT, db) for db in "abcde" for text in ("Pets?",) * 2))
    return tmp_path


def databases(env, split):
    return {task.data["database"] for task in env.tasks(split)}


def preflight(data):
    return check_inputs(load_recipe("sql", {"env_args.data": data, "env_args.difficulty": "all"}))


def in_a_new_process(data):
    catalog._load.cache_clear()
    return Sql(data).catalog


def test_unusable_questions_are_skipped_counted_by_reason_and_told_once(tmp_path, caplog):
    make_database(tmp_path / "pets.db")
    (tmp_path / "junk.db").write_text("not a database, though long enough to have a header" * 9)
    forever = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n) SELECT max(i) FROM n"
    reasons = {
        "gold query fails": ("SELECT nothing FROM pets", "pets"),
        "no rows": ("SELECT name FROM pets WHERE age > 9", "pets"),
        "only NULL": ("SELECT max(age) FROM pets WHERE age > 9", "pets"),
        "no database": (COUNT, "gone"),
        "unreadable database": (COUNT, "junk"),
        "more than 3 rows": ("SELECT 1 FROM pets, owners", "pets"),
        "answer too long to show": ("SELECT hex(zeroblob(400))", "pets"),
        "gold query over query_seconds": (forever, "pets"),
        "gold query cannot be parsed": ("PRAGMA table_info(owners)", "pets"),
    }
    data = write_questions(
        tmp_path / "q.json", ("Fine?", COUNT, "pets"), *((why, *row) for why, row in reasons.items())
    )
    for _ in range(2):
        env = Sql(data, max_rows=3, query_seconds=0.1)
    assert env.catalog.skipped == dict.fromkeys(reasons, 1)
    assert [task.data["question"] for split in ("train", "eval") for task in env.tasks(split)] == ["Fine?"]
    (told,) = caplog.messages
    assert "skipped 9 of 10" in told and f"gold query fails: 1 (first at {data}, line 7)" in told


def test_a_file_with_no_usable_question_is_refused_with_the_reasons(tmp_path):
    with pytest.raises(InputError, match="no database: 1"):
        Sql(write_questions(tmp_path / "q.json", ("Pets?", COUNT, "x" * 5_000)))


def test_with_no_dev_file_whole_databases_are_held_out_and_training_is_allowed(spider):
    env = preflight(spider).source.probe
    assert (len(env.tasks("train")), len(env.tasks("eval"))) == (8, 2)
    assert not databases(env, "train") & databases(env, "eval")


def test_the_dev_file_is_the_eval_split_with_or_without_the_other(spider):
    row = {"db_id": "a", "query": COUNT, "query_toks": ["SELECT"], "question": "Others?", "sql": {"from": {}}}
    (spider / "dev.json").write_text(json.dumps([row]))
    env = preflight(spider).source.probe
    assert (len(env.tasks("train")), len(env.tasks("eval"))) == (10, 1)
    (spider / "train_spider.json").unlink()
    assert (len(Sql(spider).tasks("train")), len(Sql(spider).tasks("eval"))) == (0, 1)


@pytest.mark.parametrize("text", ["Pets?", " PETS ?"])
def test_a_question_in_both_splits_on_one_database_is_left_out_of_training_whatever_its_sql(spider, text):
    write_questions(spider / "dev.json", (text, "SELECT count(*), 1 FROM pets", "Database/C/c.sqlite"))
    source = preflight(spider).source
    [held_out], trained = source.tasks("eval"), source.tasks("train")
    assert held_out.id.startswith("c-pets-") and len(trained) == 9 and held_out.id not in [task.id for task in trained]


def test_a_held_out_question_that_only_a_phase_has_is_left_out_of_it(spider):
    write_questions(spider / "dev.json", ("Others?", COUNT, "a"))
    rows = [{"question": text, "sql": COUNT, "db": "a", "split": "train"} for text in ("More?", "Others?")]
    (spider / "more.json").write_text(json.dumps(rows))
    phases = [{"env_args": {"data": str(spider / "more.json")}}]
    [source] = check_inputs(load_recipe("sql", {"env_args.data": spider, "phases": phases})).phase_sources.values()
    assert [task.data["question"] for task in source.tasks("train")] == ["More?"]


def test_one_database_is_split_by_gold_query_unless_rows_name_their_split(tmp_path):
    make_database(tmp_path / "pets.db")
    rows = [(f"{verb} {n}", f"SELECT {n}", "pets.db") for n in range(10) for verb in ("Say", "Give")]
    held_out = Sql(write_questions(tmp_path / "q.json", *rows)).tasks("eval")
    assert len(held_out) == 4 and len({task.data["question"][-1] for task in held_out}) == 2
    (tmp_path / "q.csv").write_text("question,sql,db,split\nA,SELECT 1,pets,\nB,SELECT 2,pets,Test\nC,SELECT 3,pets,\n")
    assert [task.data["question"] for task in Sql(tmp_path / "q.csv").tasks("eval")] == ["B"]


CLEAN = 'question,sql,database\n"Café, or not?","SELECT name, age FROM pets",pets\nMany?,SELECT 2,pets\n'
ROWS = [
    {"Question": "Café, or not?", "Gold SQL": "SELECT name, age FROM pets", "DB_ID": "pets"},
    {"question": "Many?", "query": "SELECT 2", "database": "pets.sqlite"},
]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("bom.csv", CLEAN.encode("utf-8-sig")),
        ("utf16.csv", CLEAN.encode("utf-16")),
        ("crlf.csv", CLEAN.replace("\n", "\r\n").encode()),
        ("blank.csv", ("\n" + CLEAN.replace("\n", "\n\n,,\n")).encode()),
        ("CASE.CSV", CLEAN.replace("question,sql,database", "QUESTION, Sql ,Database").encode()),
        ("names.csv", CLEAN.replace(",pets\n", ",PETS\n").encode()),
        (
            "semi.csv",
            "question;sql;database\nCafé, or not?;SELECT name, age FROM pets;pets\nMany?;SELECT 2;pets".encode(),
        ),
        ("array.json", json.dumps(ROWS, indent=2).replace("\n", "\r\n").encode("utf-8-sig")),
        ("lines.jsonl", "\r\n\r\n".join(map(json.dumps, ROWS)).encode("utf-8-sig")),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_question_files_read_the_same_however_they_were_saved(tmp_path, name, content):
    make_database(tmp_path / "pets.sqlite")
    (tmp_path / "clean.csv").write_bytes(CLEAN.encode())
    (tmp_path / name).write_bytes(content)
    clean = Sql(tmp_path / "clean.csv").catalog
    assert sum(map(len, clean.problems.values())) == 2
    assert Sql(tmp_path / name).catalog == clean


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("q.csv", 'question,sql,db\n"Two\nlines",SELECT 1,pets\n\nNo query,,pets', ", line 5: this row has no sql"),
        ("q.csv", "question,sql,db\nWho?,SELECT a, b FROM t,pets", ", line 2: 4 cells"),
        ("q.csv", 'question,sql,db\n"Who?,SELECT 1,pets\nA,B,C', ", line 2: not valid CSV"),
        ("q.csv", "question,sql,db,split\nWho?,SELECT 1,pets,later", ", line 2: split is 'later'"),
        ("q.csv", "question,sql,db\n", " holds no questions"),
        ("q.jsonl", '\n{"question": "Who?"\n{"question": "Who?"}', ", line 2: not valid JSON"),
        ("q.json", '[\n{"question": "Who?", "sql": "SELECT 1"}]', ", line 2: this row has no database"),
        ("q.json", "[\n\n7]", ", line 3: a row must be an object"),
        ("q.sqlite", "", " is a database"),
    ],
)
def test_a_broken_row_is_named_by_file_and_line(tmp_path, name, content, message):
    (tmp_path / name).write_text(content)
    with pytest.raises(InputError, match=re.escape(f"{tmp_path / name}{message}")):
        Sql(tmp_path / name)


def test_a_cached_load_equals_a_fresh_one_and_runs_no_query(spider, cache_home, monkeypatch):
    before = sorted(spider.rglob("*"))
    fresh = in_a_new_process(spider)
    monkeypatch.delattr(vetting, "vet")
    assert in_a_new_process(spider) == fresh
    assert sorted(spider.rglob("*")) == before and len(list((cache_home / "drillyard" / "sql").iterdir())) == 1


def test_an_edit_to_the_questions_or_a_database_is_seen(spider):
    assert not in_a_new_process(spider).skipped
    make_database(spider / "database/a/a.sqlite", "DROP TABLE pets; VACUUM")
    assert in_a_new_process(spider).skipped == {"gold query fails": 2}
    file = spider / "train_spider.json"
    file.write_text(file.read_text().replace(COUNT, "SELECT 1"))
    assert not Sql(spider).catalog.skipped


@pytest.mark.parametrize(
    "damage", [lambda text: text[:-9], lambda text: text.replace(b"easy", b"hard"), lambda _: b"\xff"]
)
def test_a_damaged_cache_does_no_harm(spider, cache_home, damage):
    fresh = in_a_new_process(spider)
    (file,) = (cache_home / "drillyard" / "sql").iterdir()
    file.write_bytes(damage(file.read_bytes()))
    assert in_a_new_process(spider) == fresh


def test_an_unwritable_cache_does_no_harm(tmp_path, cache_home):
    (cache_home / "drillyard").write_text("in the way")
    assert play(asking(tmp_path, COUNT, PETS), ("answer", 2)).solved
