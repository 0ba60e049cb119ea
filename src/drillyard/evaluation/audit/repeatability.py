"""Does the same task give the same episode for the same actions? A group's members are compared on that promise."""

import math
from collections.abc import Iterator
from itertools import cycle, islice, takewhile

from drillyard.core.episode import Episode, text_of
from drillyard.evaluation.audit.findings import Finding, Status
from drillyard.evaluation.audit.probes import Crowded, Limited, Saying, replies_of
from drillyard.evaluation.audit.survey import PLAYERS, Survey, play
from drillyard.interop.sources import Source, is_url

_TRIALS = 3

_SEED_IT = (
    "The members of a group would play different tasks. Draw all randomness from a generator seeded with the task's "
    "seed, set up all state in `reset`, and keep clocks, temporary paths and fresh ids out of what the model reads."
)
_SEED_THE_SERVER = (
    "The server seems to ignore its seed, so the members of a group would play different tasks. "
    "Make its `reset` draw all randomness from `seed`."
)
_KEEP_APART = (
    "Episodes that run at once seem to share state. Keep it on `self`, not in the class, the module, "
    "the global generator or a shared file."
)
_ONLY_YIELD = "A scripted player seems to change the environment itself. Let it act only through what it yields."
_STEADY_THE_JUDGE = "Noise in the reward is taken for an advantage. If a model is the judge, make it greedy."


def repeatable(survey: Survey) -> Finding:
    """Each episode was played alone. Its actions are now sent again, with the other tasks in play at the same time."""
    compared, source = 0, survey.source
    doubt = None
    for player, episodes in survey.played.items():
        originals = [episode for episode in episodes if episode.opening]
        script = Crowded(Saying({episode.task.id: replies_of(episode) for episode in originals}), len(originals))
        pairs = list(zip(originals, play(source, script, [episode.task for episode in originals]), strict=True))
        compared += sum(bool(again.opening) for _, again in pairs)
        if not (differing := [pair for pair in pairs if difference(*pair)]):
            continue
        first, again = differing[0]
        message = (
            f"Task {first.task.id!r} gave two different episodes for the same actions: {difference(first, again)}."
        )
        if all(_only_judged_apart(*pair) for pair in differing):
            doubt = Finding("repeatable", Status.WARNING, message, _STEADY_THE_JUDGE)
            continue
        trials = list(islice(cycle(differing), _TRIALS))
        if all(_repeats_with(player, source, original) for original, _ in trials):
            if all(_replays_as(source, original, original) for original, _ in trials):
                return Finding("repeatable", Status.FAIL, message, _KEEP_APART, fatal=True)
            if all(_replays_as(source, original, replay) for original, replay in trials):
                doubt = Finding("repeatable", Status.WARNING, message, _ONLY_YIELD)
                continue
        advice = _SEED_THE_SERVER if is_url(source.name) else _SEED_IT
        return Finding("repeatable", Status.FAIL, message, advice, fatal=True)
    if doubt:
        return doubt
    if not compared:
        return Finding("repeatable", Status.SKIPPED, "No task started a second time.", "Make `reset` work every time.")
    message = f"{compared} episodes came out the same when their actions were sent again."
    if survey.used_global_generator and not is_url(source.name):  # A client's back-off may use it.
        advice = "If it decides anything in an episode, use `Random(task.seed)` in its place: episodes run at once."
        return Finding("repeatable", Status.WARNING, f"{message} But the global random generator was used.", advice)
    return Finding("repeatable", Status.PASS, message)


def difference(first: Episode, second: Episode) -> str | None:
    """Where two episodes first part, in words. What a failure kept one of them from showing is not compared."""
    if not (first.opening and second.opening):
        return None
    for (what, one), (other_what, other) in zip(_shown(first), _shown(second), strict=False):
        if what != other_what:
            break
        if one != other:
            start = max(0, sum(takewhile(bool, map(str.__eq__, one, other))) - 20)
            lead = "..." if start else ""
            return f"{what} was {lead + one[start : start + 60]!r}, then {lead + other[start : start + 60]!r}"
    if not (first.score and second.score):
        return None
    if len(first.turns) != len(second.turns):
        return f"it ended after {len(first.turns)} turns, then after {len(second.turns)}"
    if not math.isclose(first.score.reward, second.score.reward, rel_tol=1e-6, abs_tol=1e-9):
        return f"the reward was {first.score.reward:.7g}, then {second.score.reward:.7g}"
    if first.score.solved != second.score.solved:
        return "only one of them was solved"
    return None


def _shown(episode: Episode) -> Iterator[tuple[str, str]]:
    yield "the opening", "\n".join(map(text_of, episode.opening))
    yield "the list of tools", repr(episode.tools)
    for number, turn in enumerate(episode.turns, 1):
        if turn.results or episode.score:
            yield f"the result of turn {number}", "\n".join(map(text_of, turn.results))


def _only_judged_apart(first: Episode, second: Episode) -> bool:
    """One reply to a data set's row, graded twice. The row fixes the task, so the group can still be compared."""
    one_reply = len(first.turns) == len(second.turns) == 1 and not first.tools
    return one_reply and bool(first.task.data) and list(_shown(first)) == list(_shown(second))


def _repeats_with(player: str, source: Source, original: Episode) -> bool:
    """Whether the player, alone again, takes the same actions and sees the same."""
    (again,) = play(source, Limited(PLAYERS[player], len(original.turns)), [original.task])
    return replies_of(again) == replies_of(original) and not difference(original, again)


def _replays_as(source: Source, original: Episode, expected: Episode) -> bool:
    (again,) = play(source, Saying({original.task.id: replies_of(original)}), [original.task])
    return not difference(expected, again)
