from dataclasses import replace
from pathlib import Path

import pytest

from drillyard.interop.sources import Source
from drillyard.rollout.search.plans import steps_of
from drillyard.rollout.search.teacher import search
from tests.interop.openenv.kit import serve
from tests.rollout.search import worlds

EXAMPLES = Path(__file__).parents[3] / "examples"
CHAIN = f"{EXAMPLES}/chains.py:Chain"
TASKS = 20


def searched(env, tasks=TASKS, budget=5000, seed=0, **arguments):
    source = Source(env, arguments)
    return search(source.make_env, source.tasks("train")[:tasks], budget=budget, seed=seed)


def calls(found):
    return {" ".join(step.tool for step in steps_of(episode)) for episode in found.demonstrations}


@pytest.mark.parametrize(
    ("env", "arguments", "wanted"),
    [
        (CHAIN, {"look_ups": 1}, "locate send_courier"),
        (CHAIN, {"look_ups": 2}, "find_parcel locate send_courier"),
        (CHAIN, {"look_ups": 3}, "find_order find_parcel locate send_courier"),
        (CHAIN, {"look_ups": 1, "listed": True}, "locate send_courier"),
        (CHAIN, {"look_ups": 3, "listed": True}, "find_order find_parcel locate send_courier"),
        (worlds.Refund, {}, "open_invoice refund"),
        (worlds.Phrases, {}, "where_is fetch"),
        (worlds.Images, {}, "inspect reserve"),
        (worlds.Rows, {}, "list_users renew"),
        (worlds.Bill, {}, "price multiply answer"),
        (worlds.Asks, {}, "address (reply)"),
        (worlds.Library, {}, "catalogue borrowers extend"),
        ("ops", {}, "read_runbook create_ticket post_message finish"),
    ],
)
def test_one_plan_with_exactly_the_right_calls_solves_every_task(env, arguments, wanted):
    found = searched(env, **arguments)
    assert calls(found) == {wanted} and found.by_plan >= TASKS - 1
    assert all(episode.score.solved for episode in found.demonstrations)


@pytest.mark.parametrize("env", [worlds.Mood, worlds.Sum, f"{EXAMPLES}/bins.py:Bins"])
def test_with_nothing_to_look_up_each_task_has_its_own_success(env):
    found = searched(env)
    assert len(found.demonstrations) == TASKS and len(calls(found)) == 1
    assert all(episode.score.solved and len(episode.turns) == 1 for episode in found.demonstrations)


def test_an_answer_that_is_no_copy_comes_after_the_look_up_that_it_follows_from():
    found = searched(f"{EXAMPLES}/lookup.py:Helpdesk")
    assert len(found.demonstrations) == TASKS and calls(found) == {"read_ticket assign"}


def test_a_look_up_is_made_rightly_however_the_task_is_worded():
    found = searched(worlds.Credit)
    assert len(found.demonstrations) == TASKS and calls(found) == {"balance decide"}
    assert all("euros" in episode.turns[0].results[0]["content"] for episode in found.demonstrations)


def test_several_values_are_copied_from_tasks_of_two_wordings():
    assert searched(worlds.Booking, tasks=40).by_plan == 40


def test_a_look_up_that_costs_reward_is_taught_though_a_guess_is_paid_better():
    found = searched(worlds.Toll)
    assert calls(found) == {"who_has ask"} and found.by_plan == TASKS


def test_a_budget_that_runs_out_leaves_no_guess_behind():
    found = searched(worlds.Credit, budget=280)
    assert found.best.score.solved and not found.demonstrations and found.why_none == "its budget ran out"


def test_a_calculator_is_called_as_each_problem_says_though_a_guess_would_do():
    found = searched(worlds.Riddle)
    assert calls(found) == {"take read calculate take put"} and found.by_plan == TASKS
    for episode in found.demonstrations:
        (world := worlds.Riddle()).reset(episode.task)
        assert steps_of(episode)[2].arguments == world.call


def test_a_plan_that_repeats_itself_serves_tasks_of_any_length():
    found = searched(worlds.Queue)
    assert calls(found) == {"sort" + " take put" * things for things in (3, 4, 5)} and found.by_plan == TASKS


def test_a_choice_that_only_the_reward_confirms_is_no_plan():
    found = searched(worlds.Desks)
    assert calls(found) == {"read_review open_ticket close_ticket"} and not found.by_plan


def test_the_text_game_is_taught_with_its_calculator():
    pytest.importorskip("textworld_express")
    found = searched(f"{EXAMPLES}/text_game.py:Arithmetic")
    assert calls(found) == {"take read calculate take put"} and found.by_plan == TASKS


def test_with_no_solved_the_best_reward_is_the_success():
    found = searched(worlds.Unjudged)
    assert [episode.score.reward for episode in found.demonstrations] == [2.1] * TASKS
    assert all(len(episode.turns) == 3 for episode in found.demonstrations)


def test_a_trl_class_is_searched_and_its_episodes_are_closed_with_a_reply():
    found = searched(worlds.Servers)
    assert calls(found) == {"describe describe drain reboot"}
    assert [episode.turns[-1].reply.text for episode in found.demonstrations] == ["Done."] * TASKS


def test_a_server_is_searched_through_its_url():
    with serve(worlds.Phrases) as host:
        assert not Source(host.url, {}).is_costly
        assert calls(searched(host.url, tasks=8)) == {"where_is fetch"}


def test_a_reward_that_any_arguments_earn_is_not_taught():
    found = searched(worlds.PaysForAnything, budget=20_000)
    assert not found.demonstrations and "too few tasks" in found.why_none and found.episodes < 4000
    assert found.best.score.reward == 0.1


def test_the_budget_is_never_passed_and_a_seed_repeats_exactly():
    resets = []

    class Counted(worlds.Phrases):
        def reset(self, task):
            resets.append(task)
            return super().reset(task)

    found = searched(Counted, budget=30)
    assert len(resets) == found.episodes <= 30 and found.why_none == "its budget ran out"
    assert searched(worlds.Rows, seed=3) == searched(worlds.Rows, seed=3)


def test_no_judge_or_simulated_user_is_asked():
    class Asked:
        async def grade(self, *_):
            pytest.fail("A model was asked.")

    source = Source(worlds.Phrases, {})
    env = replace(source.make_env, judges=[Asked()], has_judges=True, user=Asked().grade)
    assert calls(search(env, source.tasks("train")[:TASKS], budget=2000, seed=0)) == {"where_is fetch"}


def test_a_reward_that_lacks_its_judge_is_no_success():
    source = Source(worlds.Unjudged, {}, has_judges=True)
    assert not search(source.make_env, source.tasks("train")[:TASKS], budget=600, seed=0).demonstrations
