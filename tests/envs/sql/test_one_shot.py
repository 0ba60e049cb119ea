import pytest

from drillyard.core.errors import InputError
from drillyard.envs.sql.env import Sql
from drillyard.envs.sql.tidy import tidied
from tests.envs.sql.kit import asking, episodes, play, solved

GOLD = 'select T1.NAME  from pets as T1 join owners AS t2 on T1.owner = T2.id where t2.name  =  "Ada"'
TIDY = "SELECT pets.name FROM pets JOIN owners ON pets.owner = owners.id WHERE owners.name = 'Ada'"


@pytest.mark.parametrize(
    ("sql", "right"),
    [
        (TIDY, True),
        ("SELECT name FROM pets ORDER BY age DESC", True),
        ("SELECT name FROM pets LIMIT 1", False),
        ("SELECT name, age FROM pets", False),
        ("SELECT name FROM pets WHERE age > 9", False),
        ("SELECT 'a, b'", False),
        ("SELECT colour FROM pets", False),
    ],
)
def test_the_schema_is_shown_and_the_first_query_is_the_answer(tmp_path, sql, right):
    game = play(asking(tmp_path, GOLD), ("query", sql), ("query", TIDY), one_shot=True)
    assert "- pets: name, age, owner -> owners.id\n" in game.opening[-1]["content"]
    assert game.env.done and len(game.seen) == 1 and game.solved == right


def test_a_share_is_of_the_training_questions_alone_and_the_oracle_solves_both_kinds():
    env = Sql(one_shot=0.7)
    assert env.tasks("eval") == Sql().tasks("eval")
    for split, least, most in (("train", 0.55, 0.85), ("eval", 0, 0)):
        played = episodes("oracle", env.tasks(split)[:100], one_shot=0.7)
        assert all(episode.score.solved for episode in played)
        assert least <= sum(len(episode.turns) == 1 for episode in played) / 100 <= most
    assert solved("oracle", env.tasks("eval")[:20], one_shot=True) == 1


@pytest.mark.parametrize("value", ["yes", -0.1, 2])
def test_another_value_is_refused(value):
    with pytest.raises(InputError, match="one_shot must be"):
        Sql(one_shot=value)


@pytest.mark.parametrize(
    ("sql", "wanted"),
    [
        (GOLD, TIDY),
        ('SELECT "age" FROM PETS', 'SELECT "age" FROM pets'),
        ("SELECT a.age FROM pets AS a JOIN pets AS b ON a.age < b.age", None),
        ("SELECT (", None),
    ],
)
def test_a_query_is_tidied_to_the_schemas_own_words(sql, wanted):
    assert tidied(sql, ["pets", "owners", "name", "age", "owner", "id"]) == (wanted or sql)


def test_the_oracle_keeps_the_gold_query_where_tidying_would_change_its_rows(tmp_path):
    gold = "SELECT a.name FROM pets AS a WHERE a.age = (SELECT max(b.age) FROM pets AS b WHERE b.name = a.name)"
    for sql, wanted in ((gold, gold), (GOLD, TIDY)):
        (folder := tmp_path / str(len(sql))).mkdir()
        data = asking(folder, sql)
        (episode,) = episodes("oracle", Sql(data).tasks("train"), data=data, one_shot=True)
        assert episode.score.solved and episode.turns[0].reply.calls[0].arguments == {"sql": wanted}
