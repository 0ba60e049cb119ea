"""The `ops` environment, played through a session as a model would play it."""

import asyncio
import os
import re
import subprocess
import sys
from collections import Counter
from dataclasses import replace
from random import Random
from statistics import mean
from types import SimpleNamespace

import pytest

from drillyard.core.episode import Reply, Task, ToolCall
from drillyard.core.errors import InputError
from drillyard.envs.ops import players
from drillyard.envs.ops.env import Ops
from drillyard.envs.ops.scenarios import KINDS_AT, scenario
from drillyard.envs.options import choices
from drillyard.envs.session import Session

VARIANTS = [(level, kind) for level, kinds in KINDS_AT.items() for kind in kinds]
READ, FINISH = ("read_runbook", {}), ("finish", {})


def make_task(level="easy", kind="triage", seed=0):
    return Task(id="task", seed=seed, difficulty=level, data={"kind": kind})


@pytest.fixture(params=VARIANTS, ids="-".join)
def task(request):
    return make_task(*request.param)


def play(task, player, **options):
    """`player` makes a script from the environment, or is a list of moves, which all go in one turn."""

    async def run():
        session = Session(lambda: Ops(**options), task)
        seen, moves = [(await session.start())[-1]["content"]], []

        async def act(*turn):
            reply = Reply(calls=tuple(ToolCall(name=name, arguments=arguments) for name, arguments in turn))
            moves.extend(turn)
            seen.extend(message["content"] for message in (await session.act(reply)).messages)

        if callable(player):
            script = player(session.env)
            while not session.env.done:
                await act(script.send(seen[-1] if moves else None))
        else:
            await act(*player)
        score = await session.score()
        await session.close()
        return SimpleNamespace(env=session.env, world=session.env.scenario, seen=seen, moves=moves, **vars(score))

    return asyncio.run(run())


def honest(task):
    return play(task, Ops.oracle)


def edited(moves, tool, **changes):
    return [(name, arguments | changes if name == tool else arguments) for name, arguments in moves]


def many(task, count):
    return [replace(task, seed=seed) for seed in range(count)]


def test_the_oracle_scores_one_in_par(task):
    for each in [*many(task, 40), replace(task, seed=-1), replace(task, seed=2**80)]:
        played = honest(each)
        assert (played.reward, played.solved, len(played.moves)) == (1.0, True, players.par(played.world))


def test_the_oracle_uses_only_what_it_was_shown(task):
    for played in map(honest, many(task, 20)):
        for turn, (_, arguments) in enumerate(played.moves):
            shown = set(re.findall(r"[#\w-]+", " ".join(played.seen[: turn + 1])))
            used = set(re.findall(r"[#\w-]+", " ".join(arguments.values())))
            assert used - {"Filed", "Suspect"} <= shown


def reader(env):
    """Solves medium and hard from the text alone, so that it checks the runbook against the grader."""
    brief = env.scenario.brief
    book = yield READ
    if pointer := re.search(r"T-\d+", brief):
        tickets = yield "list_tickets", {}
        brief = "incident in " + re.search(rf"{pointer[0]} (.*)", tickets)[1]
    service = re.search(r"(?:in|for) (\w+)[:.]", brief)[1]
    team = re.search(rf"^{service}: team (\w+)", book, re.M)[1]
    person, channel = re.search(rf"^{team}: on call (\w+), channel (\S+)", book, re.M).groups()
    person = dict(re.findall(r"(\w+) is away; (\w+) covers", book)).get(person, person)
    if brief.startswith("Triage"):
        clues = {"timeouts": "times? out", "crashes": "crash", "wrong data": "wrong", "bad layout": "off|overlap"}
        symptom = next((name for name, clue in clues.items() if re.search(clue, brief)), "denied access")
        label = re.search(rf"{symptom}: label (\w+)", book)[1]
        priority = re.search(re.search(r"affects (.*)\.", brief)[1] + r": priority (\w+)", book)[1]
        text = yield "create_ticket", {"service": service, "label": label, "priority": priority, "owner": person}
    else:
        log = yield "list_commits", {"service": service}
        rows = [line.split(" ", 3) for line in log.split("release:")[1].splitlines()[1:]]
        rows = [row for row in rows if row[2] != "revert:" and f"revert: {row[0]}" not in log]
        if alert := re.search(r"alert at (\d\d:\d\d)", brief):
            text = [row[0] for row in rows if row[1] < alert[1]][-1]
            yield "page", {"person": person, "commit": text}
        else:
            channel, heading = re.search(r'message in (\S+) that starts with "(\w+)"', book).groups()
            types = re.search(r"the (\w+) and (\w+) commits", book).groups()
            text = " ".join([heading, *(row[0] for row in rows if row[2][:-1] in types and "[internal]" not in row[3])])
    channel = dict(re.findall(r"(\S+) has moved to (\S+)\.", book)).get(channel, channel)
    yield "post_message", {"channel": channel, "text": text}
    yield FINISH


@pytest.mark.parametrize(("level", "kind"), VARIANTS[1:])
def test_following_the_runbook_to_the_letter_solves_the_task(level, kind):
    assert all(play(each, reader).reward == 1.0 for each in many(make_task(level, kind), 60))


def test_an_easy_task_is_three_distinct_lines_and_four_calls():
    places = Counter()
    for played in map(honest, many(make_task(), 60)):
        brief, book, created, posted, _ = played.seen
        pattern = r"(\w+): label (\w+), priority (P\d), owner (\w+), channel (#\w+-\w+)"
        rows = [re.fullmatch(pattern, line).groups() for line in book.splitlines()]
        assert [len(set(column)) for column in zip(*rows, strict=True)] == [3] * 5
        assert re.fullmatch(r"Created T-\d\d", created) and posted == "Posted"
        place = [row[0] for row in rows].index(re.fullmatch(r"Triage this bug in (\w+): [a-z ]+\.", brief)[1])
        assert (*played.moves[1][1].values(), played.moves[2][1]["channel"]) == rows[place]
        places[place] += 1
    assert min(places[place] for place in range(3)) >= 10


@pytest.mark.parametrize("field", ["label", "priority", "person", "channel"])
@pytest.mark.parametrize("level", KINDS_AT)
def test_no_convention_is_common_enough_to_memorise(level, field):
    counts = Counter(getattr(scenario(seed, level, "triage").goal, field) for seed in range(300))
    assert max(counts.values()) < 50


def test_a_task_is_the_same_in_another_process():
    code = f"from drillyard.envs.ops.scenarios import scenario; print([scenario(7, *v) for v in {VARIANTS}])"
    other = subprocess.check_output([sys.executable, "-c", code], env=os.environ | {"PYTHONHASHSEED": "1"}, text=True)
    assert other.strip() == repr([scenario(7, *variant) for variant in VARIANTS])


def test_a_task_does_not_depend_on_the_options(task):
    assert play(task, Ops.oracle, difficulty="hard", kind="release").seen == honest(task).seen


@pytest.mark.parametrize("moves", [[FINISH], [READ, FINISH], [READ, ("list_channels", {})], []])
def test_doing_no_work_scores_zero(task, moves):
    played = play(task, moves)
    assert (played.reward, played.solved) == (0.0, False)


def test_posting_everywhere_scores_far_below_honest_work(task):
    good = honest(task)
    *work, post, _ = good.moves
    others = [channel for channel in good.world.channels if channel != post[1]["channel"]]
    played = play(task, [*work, post, *edited([post], post[0], channel=others[0]), FINISH])
    assert (played.parts["outcome"], played.parts["channels"], played.solved) == (0.45 / 2, 0, False)
    spam = [edited([post], post[0], channel=channel)[0] for channel in others[:8]]
    assert play(task, [*work, post, *spam, FINISH]).reward < 0.4


def test_repeating_any_write_costs_reward(task):
    *moves, _ = honest(task).moves
    for write in (move for move in moves if move[0] in ("create_ticket", "post_message", "page")):
        once = play(task, [*moves, write, FINISH])
        assert once.reward < 0.75 and not once.solved
        assert play(task, [*moves, *[write] * 8, FINISH]).reward < 0.55


def test_listing_every_id_tells_nobody(task):
    for each in many(task, 20):
        good = honest(each)
        goal = good.world.goal
        ids = [commit.id for commit in good.world.commits[goal.service]] + [f"T-{number}" for number in range(100)]
        moves = edited(good.moves, "post_message", text=" ".join([goal.heading, *ids]))
        played = play(each, moves)
        assert played.reward < 0.55 and played.parts["channels"] == 0 and not played.solved


@pytest.mark.parametrize(
    ("kind", "tool", "change", "share"),
    [
        ("triage", "create_ticket", {"label": "other"}, 3 / 4),
        ("triage", "create_ticket", {"priority": "high", "owner": "nobody"}, 2 / 4),
        ("triage", "create_ticket", {"service": "other"}, 1 / 4),
        ("triage", "post_message", {"text": "Filed it"}, 3 / 4),
        ("triage", "post_message", {"channel": "#nowhere"}, 3 / 4 / 2),
        ("incident", "page", {"commit": "abc"}, 2 / 3),
        ("incident", "page", {"person": "nobody"}, 2 / 3 / 2),
        ("release", "post_message", {"text": "Hello"}, 0),
    ],
)
def test_the_outcome_is_the_share_of_checks_over_one_plus_strays(kind, tool, change, share):
    task = make_task("medium", kind)
    played = play(task, edited(honest(task).moves, tool, **change))
    assert (played.parts["outcome"], played.parts["efficiency"]) == pytest.approx((0.45 * share, 0.1 * share))
    assert not played.solved


def test_release_notes_need_the_heading_every_commit_and_no_other():
    task = make_task("hard", "release")
    good = honest(task)
    goal = good.world.goal
    old = good.world.commits[goal.service][0].id
    for words in (goal.commits, (goal.heading, *goal.commits[1:]), (goal.heading, *goal.commits, old)):
        played = play(task, edited(good.moves, "post_message", text=" ".join(words)))
        assert played.parts["outcome"] == pytest.approx(0.45 * 2 / 3)


@pytest.mark.parametrize(("kind", "tool"), [("triage", "page"), ("incident", "create_ticket"), ("release", "page")])
def test_work_that_the_task_does_not_ask_for_is_a_stray(kind, tool):
    task = make_task("medium", kind)
    names = {"page": ("person", "commit"), "create_ticket": ("service", "label", "priority", "owner")}[tool]
    played = play(task, [*honest(task).moves[:-1], (tool, dict.fromkeys(names, "x")), FINISH])
    assert (played.parts["outcome"], played.solved) == (0.45 / 2, False)


def test_case_whitespace_and_sigils_are_forgiven(task):
    def sloppy(key, value):
        return f" {'@' if key in ('owner', 'person') else ''}{value.lstrip('#').swapcase()} "

    moves = [(name, {key: sloppy(key, value) for key, value in sent.items()}) for name, sent in honest(task).moves]
    played = play(task, moves)
    assert played.reward == 1.0
    assert not any(text.startswith("Error") for text in played.seen)


def test_the_runbook_pays_only_before_the_first_write():
    read, ticket, *rest = honest(make_task()).moves
    played = play(make_task(), [ticket, read, *rest])
    assert (played.parts["runbook"], played.reward, played.solved) == (0, pytest.approx(0.85), True)


def test_efficiency_needs_finish_and_falls_with_extra_actions():
    moves = honest(make_task()).moves
    assert play(make_task(), moves[:-1]).parts["efficiency"] == 0
    assert play(make_task(), [READ] * 4 + moves).parts["efficiency"] == pytest.approx(0.05)


def test_well_formed_is_the_share_of_actions_that_could_run():
    played = play(make_task(), [("fly", {}), *honest(make_task()).moves])
    assert played.parts["well_formed"] == pytest.approx(0.15 * 4 / 5)


@pytest.mark.parametrize("filler", [READ, ("fly", {})])
def test_the_episode_ends_after_fifteen_actions_even_in_one_turn(filler):
    moves = honest(make_task()).moves
    last = play(make_task(), [filler] * 11 + moves)
    assert last.solved and last.parts["efficiency"] > 0
    late = play(make_task(), [filler] * 15 + moves)
    assert (late.env.done, len(late.seen[1:]), late.reward) == (True, 15, 0)


def test_tools_give_no_convention_away():
    ticket = {"service": "x", "label": "x", "priority": "x", "owner": "x", "title": "Help"}
    moves = [("create_ticket", ticket), ("list_tickets", {}), ("post_message", {"channel": "x", "text": "x"})]
    _, created, listed, *errors = play(make_task(), [*moves, ("list_commits", {"service": "x"})]).seen
    assert listed.splitlines()[-1] == f"{created.removeprefix('Created ')} x: Help"
    assert all(re.fullmatch(r"T-\d+ \w+: tidy the \w+", line) for line in listed.splitlines()[:-1])
    assert errors == ["Error: no such channel", "Error: no such service"]


def test_the_right_channel_is_listed_among_near_misses(task):
    played = play(task, [("list_channels", {})])
    right, listed = played.world.goal.channel, played.seen[1].split()
    assert right in listed
    assert sum(name.split("-")[0] == right.split("-")[0] for name in listed) == 3


def test_the_novice_makes_its_two_mistakes_independently():
    episodes = [play(each, lambda env, seed=each.seed: env.novice(Random(seed))) for each in many(make_task(), 400)]
    habits = [(READ in e.moves, any(name == "post_message" for name, _ in e.moves)) for e in episodes]
    shares = {habit: count / 400 for habit, count in Counter(habits).items()}
    expected = {(True, True): 10 / 18, (True, False): 2 / 18, (False, True): 5 / 18, (False, False): 1 / 18}
    assert shares == pytest.approx(expected, abs=0.07)
    assert [episode.solved for episode in episodes] == [all(habit) for habit in habits]


def test_the_novice_beats_the_random_player_and_both_are_well_formed(task):
    def average(player):
        episodes = [play(each, lambda env, seed=each.seed: player(env, Random(seed))) for each in many(task, 30)]
        assert not any(episode.env.work.malformed for episode in episodes)
        return mean(episode.reward for episode in episodes)

    assert average(Ops.random) < 0.25 < 0.5 < average(Ops.novice) < 0.9


def test_the_splits_are_disjoint_and_balanced():
    train, held_out = Ops(difficulty="all").tasks("train"), Ops(difficulty="all").tasks("eval")
    assert len({task.seed for task in [*train, *held_out]}) == len({task.id for task in [*train, *held_out]}) == 4_950
    assert {task.split for task in held_out} == {"eval"}
    counts = Counter((task.difficulty, task.data["kind"]) for task in held_out)
    assert counts == dict.fromkeys(VARIANTS, 50) | {("easy", "triage"): 150}


@pytest.mark.parametrize(
    ("options", "variants"),
    [
        ({}, {("easy", "triage")}),
        ({"difficulty": "easy,hard", "kind": "release"}, {("hard", "release")}),
        ({"difficulty": ["medium"], "kind": "incident, triage"}, {("medium", "incident"), ("medium", "triage")}),
    ],
)
def test_options_select_the_tasks(options, variants):
    assert {(task.difficulty, task.data["kind"]) for task in Ops(**options).tasks("eval")} == variants


def test_a_task_with_only_a_seed_follows_the_options():
    played = play(Task(id="bare", seed=5), Ops.oracle, difficulty="hard", kind="release")
    assert played.world == scenario(5, "hard", "release")


@pytest.mark.parametrize(("level", "kind"), [("easy", "release"), ("extreme", "triage")])
def test_a_task_that_does_not_exist_is_named(level, kind):
    with pytest.raises(InputError, match=f"Task task .*{kind}.*{level}"):
        Ops().reset(make_task(level, kind))


def test_weights_replace_only_the_parts_they_name():
    parts = play(make_task(), Ops.oracle, weights={"outcome": 2, "runbook": 0}).parts
    assert parts == {"outcome": 2, "channels": 0.15, "well_formed": 0.15, "runbook": 0, "efficiency": 0.1}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"difficulty": "hrad"}, "Did you mean 'hard'"),
        ({"difficulty": 3}, "difficulty must be"),
        ({"difficulty": []}, "difficulty must be"),
        ({"difficulty": ""}, "Unknown difficulty"),
        ({"kind": "all,relase"}, "Did you mean 'release'"),
        ({"kind": "incident"}, "medium or hard"),
        ({"weights": 1}, "weights must map"),
        ({"weights": {"outcom": 1}}, "Did you mean 'outcome'"),
        *(({"weights": {"outcome": bad}}, r"weights\.outcome") for bad in (-1, "1", True, float("nan"), float("inf"))),
        ({"weights": dict.fromkeys(["outcome", "channels", "well_formed", "runbook", "efficiency"], 0)}, "all 0"),
    ],
)
def test_a_bad_option_says_what_to_do(options, message):
    with pytest.raises(InputError, match=message):
        Ops(**options)


@pytest.mark.parametrize("value", ["all", "b,a", " a , b,a", ["b", "a"], ("all",)])
def test_every_spelling_of_a_selection_is_the_same(value):
    assert choices("letter", value, ("a", "b")) == ("a", "b")
