import pytest

from drillyard.core.errors import InputError
from drillyard.envs.sql.env import Sql
from tests.envs.sql.kit import episodes

TASKS = Sql().tasks("train")[::9]


def calls(turns):
    return [turn.reply.calls for turn in turns]


def test_the_oracle_errs_once_in_a_share_of_the_questions_and_otherwise_plays_as_ever():
    erring, kinds = episodes("oracle", TASKS, mistakes=0.5), []
    for episode, plain in zip(erring, episodes("oracle", TASKS), strict=True):
        wrong = [turn for turn in episode.turns if turn.reply.mistake]
        assert episode.score.solved and len(wrong) <= 1
        assert calls(turn for turn in episode.turns if turn not in wrong) == calls(plain.turns)
        for turn in wrong:
            assert turn.reply.calls not in calls(plain.turns)
            name, heard = turn.reply.calls[0].name, turn.results[0]["content"]
            kinds.append(heard.split(": ")[1] if name == "query" else name)
    assert set(kinds) == {"describe", "no such column", "no such table"}
    assert 0.35 < len(kinds) / len(TASKS) < 0.65


def test_a_forgotten_join_is_put_right_by_describing_the_other_table():
    played = episodes("oracle", TASKS, mistakes=1)
    names = {tuple(turn.reply.calls[0].name for turn in episode.turns) for episode in played}
    assert ("describe", "query", "describe", "query", "answer") in names


@pytest.mark.parametrize("options", [{"steps": 3}, {"one_shot": True}])
def test_there_is_no_mistake_where_it_would_cost_the_answer(options):
    played = episodes("oracle", TASKS[:20], mistakes=1, **options)
    assert all(episode.score.solved for episode in played)
    assert not any(turn.reply.mistake for episode in played for turn in episode.turns)


@pytest.mark.parametrize("value", ["yes", True, -0.1, 2])
def test_another_value_is_refused(value):
    with pytest.raises(InputError, match="mistakes must be"):
        Sql(mistakes=value)
