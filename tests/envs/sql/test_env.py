import json
from contextlib import closing

import pytest

from drillyard.core.episode import Task
from drillyard.core.errors import InputError
from drillyard.envs.sql.database import Database
from drillyard.envs.sql.env import DIFFICULTIES, Sql
from drillyard.envs.sql.generated import generated_questions
from drillyard.envs.sql.hardness import analyse
from drillyard.pipeline.load import load_recipe
from drillyard.pipeline.preflight import check_inputs
from tests.cli.kit import drillyard
from tests.envs.sql.kit import asking, episodes, play, solved

GOLD = "SELECT pets.name FROM pets JOIN owners ON owner = id WHERE owners.name = 'Ada'"
EXPLORE = [("describe", "pets"), ("sample", "owners"), ("query", GOLD)]


@pytest.fixture
def data(tmp_path):
    return asking(tmp_path, GOLD)


def test_the_opening_has_the_question_and_table_names_only(data):
    game = play(data)
    assert (game.env.question, game.env.schema_info) == ("What?", "Tables:\n- owners\n- pets")
    assert game.opening[-1]["content"] == "Tables:\n- owners\n- pets\nWhat?"
    assert game.reward == 0


def test_a_right_answer_dominates_and_wandering_never_beats_answering(data):
    assert play(data, *EXPLORE, ("answer", "a, b")).reward == pytest.approx(1)
    assert play(data, ("answer", "a, b")).reward == pytest.approx(0.95)
    assert play(data, *EXPLORE, ("answer", GOLD)).reward == pytest.approx(0.1)
    assert 0 < play(data, *EXPLORE * 4).reward <= play(data, ("answer", "no idea")).reward


def test_progress_is_paid_once_and_only_towards_the_gold(data):
    near = ("query", "SELECT name FROM pets LIMIT 1")
    rewards = [play(data, *moves).reward for moves in ([("query", "SELECT 5")], EXPLORE[:1], [near], EXPLORE)]
    assert rewards[0] == 0 and rewards == sorted(set(rewards))
    assert play(data, near, near, EXPLORE[0], ("sample", "pets")).reward == rewards[2]


@pytest.mark.parametrize("waste", [("describe", "pets"), ("query", "oops"), ("fly", "away")])
def test_the_answer_may_be_the_tenth_step_but_not_the_eleventh(data, waste):
    assert play(data, *[waste] * 9, ("answer", "a, b")).solved
    late = play(data, *[waste] * 10, ("answer", "a, b"))
    assert late.env.done and not late.solved and len(late.seen) == 10


def test_the_cpu_recipe_tells_the_player_the_steps_that_it_gets():
    recipe = load_recipe("sql")
    with closing(Sql(**recipe.env_args)) as env:
        env.reset(env.tasks("train")[0])
        assert "You have 4 steps" in env.system and (recipe.grpo.max_turns or env.max_turns) == 4
        assert [bool(env.query("SELECT 1")) and env.done for _ in range(4)] == [False, False, False, True]


def test_the_first_answer_is_final(data):
    assert not play(data, ("answer", "c"), ("answer", "a, b")).solved


@pytest.mark.parametrize(
    "options",
    [
        {"difficulty": "hardest"},
        {"max_rows": 0},
        {"steps": 1},
        {"max_rows": "9"},
        {"query_seconds": -1},
        {"data": ""},
        {"data": 3},
    ],
    ids=str,
)
def test_a_bad_option_is_named(options):
    with pytest.raises(InputError, match=next(iter(options))):
        Sql(**options)


def test_a_task_with_only_a_seed_picks_a_question_and_an_unknown_one_is_refused():
    env = Sql(difficulty="hard")
    with closing(env):
        assert env.reset(Task(id="any", seed=3)) == env.reset(env.tasks("train")[3])
        with pytest.raises(InputError, match="'gone'"):
            env.reset(Task(id="gone", data={"question": "Who?"}))


def test_built_in_questions_all_load_and_the_difficulties_divide_them():
    assert not Sql().catalog.skipped
    for split in ("train", "eval"):
        sizes = [len(Sql(difficulty=level).tasks(split)) for level in DIFFICULTIES]
        assert all(sizes) and sum(sizes) == len(Sql().tasks(split))


def test_held_out_databases_share_no_table_with_training():
    tables = {"train": set(), "eval": set()}
    for split, source in {(question.split, question.source) for question in generated_questions()}:
        with closing(Database(source, 1)) as database:
            tables[split].update(database.tables())
    assert tables["eval"] and not tables["train"] & tables["eval"]


def test_no_built_in_answer_depends_on_how_a_tie_is_broken():
    for question in generated_questions():
        if " LIMIT " in question.sql:
            with closing(Database(question.source, 1)) as database:
                one, other = (database.run(question.sql.replace(" LIMIT", f", 1 {way} LIMIT")) for way in ("", "DESC"))
            assert one.rows == other.rows, question.text


def test_the_players_rank_on_built_in_tasks():
    tasks = Sql().tasks("eval")[::3]
    played = episodes("oracle", tasks)
    assert all(episode.score.solved and episode.score.reward == pytest.approx(1) for episode in played)
    assert solved("random", tasks) < 0.08 < 0.4 < solved("novice", tasks) < 0.9


@pytest.mark.parametrize(("name", "levels"), [("sql", [{"easy"}]), ("sql-gpu", [{"easy"}, {"easy", "medium"}])])
def test_the_recipes_pass_preflight_with_their_phases_tasks(name, levels):
    sources = check_inputs(load_recipe(name)).phase_sources.values()
    assert [{task.difficulty for task in source.tasks("train")} for source in sources] == levels


def test_the_command_tells_of_skips_once_and_keeps_its_json_clean(data):
    rows = [{"question": "Who?", "sql": sql, "db": "pets", "split": "eval"} for sql in (GOLD, "oops")]
    data.write_text(json.dumps(rows))
    run = drillyard("eval", "sql", "-e", f"data={data}", "--policy", "oracle", "--json")
    assert json.loads(run.stdout)["results"][0]["solved"]["mean"] == 1
    assert run.stderr.count("gold query fails: 1") == 1


def test_a_sample_of_spider_is_solved_by_the_oracle_and_not_at_random(shared_data, tmp_path):
    rows = json.loads((shared_data / "spider/train_spider.json").read_text("utf-8"))[::20]
    (tmp_path / "dev.json").write_text(json.dumps(rows))
    (tmp_path / "database").symlink_to(shared_data / "spider/database")
    env = Sql(tmp_path)
    tasks = env.tasks("eval")
    assert len(tasks) > 0.88 * len(rows) and len(tasks) + sum(env.catalog.skipped.values()) == len(rows)
    assert solved("oracle", tasks, data=tmp_path) == 1
    assert solved("random", tasks, data=tmp_path) < 0.08


def test_hardness_agrees_with_spiders_evaluator(shared_data):
    rows, official = (
        json.loads((shared_data / "spider" / name).read_text("utf-8"))[::4]
        for name in ("train_spider.json", "train_hardness.json")
    )
    assert sum(analyse(row["query"])[0] == level for row, level in zip(rows, official, strict=True)) >= 0.97 * len(rows)
