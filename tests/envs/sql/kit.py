import asyncio
import json
import sqlite3
from contextlib import closing
from types import SimpleNamespace

from drillyard.core.episode import Reply, ToolCall
from drillyard.envs.session import Session
from drillyard.envs.sql.env import Sql
from drillyard.rollout.loop import Rollout
from drillyard.rollout.scripted import ScriptedPolicy

PETS = """
CREATE TABLE owners (id INTEGER PRIMARY KEY, name TEXT);
CREATE TABLE pets (name TEXT, age INT, owner INT REFERENCES owners (id));
INSERT INTO owners VALUES (1, 'Ada'), (2, 'Ben');
INSERT INTO pets VALUES ('a', 1, 1), ('b', 2, 1);
"""


def make_database(path, script=PETS):
    path.parent.mkdir(parents=True, exist_ok=True)
    with closing(sqlite3.connect(path)) as connection:
        connection.executescript(script)
    return path


def write_questions(path, *rows):
    """Each row is (question, gold query, database), and is written with Spider's field names."""
    path.write_text(json.dumps([dict(zip(("question", "query", "db_id"), row, strict=True)) for row in rows], indent=1))
    return path


def asking(folder, sql, script=PETS):
    """A question file with one question, about a new database."""
    make_database(folder / "pets.sqlite", script)
    return write_questions(folder / "questions.json", ("What?", sql, "pets"))


def play(data, *moves, **options):
    """The first task, with every (tool, argument) of `moves` in one turn."""
    keys = {"query": "sql", "answer": "value"}
    calls = tuple(ToolCall(name=name, arguments={keys.get(name, "table"): value}) for name, value in moves)

    async def run():
        session = Session(lambda: Sql(data, **options), Sql(data, **options).tasks("train")[0])
        opening = await session.start()
        messages = (await session.act(Reply(calls=calls))).messages if calls else ()
        score = await session.score()
        await session.close()
        return SimpleNamespace(env=session.env, opening=opening, seen=[m["content"] for m in messages], **vars(score))

    return asyncio.run(run())


def episodes(player, tasks, **options):
    rollout = Rollout(make_env=lambda: Sql(**options), policy=ScriptedPolicy(player), concurrency=4)
    return rollout.episodes([(task, seed) for seed, task in enumerate(tasks)])


def solved(player, tasks, **options):
    return sum(episode.score.solved for episode in episodes(player, tasks, **options)) / len(tasks)
