"""Does the same task give the same episode for the same actions? A group's members are compared on that promise."""

import math
import re
from collections.abc import Iterator, Sequence
from itertools import cycle, islice, takewhile

from drillyard.core.episode import Episode, Reply, text_of
from drillyard.evaluation.audit.findings import Finding, Status
from drillyard.evaluation.audit.probes import Crowded, Limited, Saying, replies_of
from drillyard.evaluation.audit.survey import PLAYERS, Survey, play
from drillyard.interop.sources import MCP, Source, is_url

Pair = tuple[Episode, Episode]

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
_ISOLATE = (
    "If episodes change the server's state, set env_args.isolate = true to give each its own session, "
    "or leave the tools that do so out of env_args.tools."
)
_ONLY_YIELD = "A scripted player seems to change the environment itself. Let it act only through what it yields."
_STEADY_THE_JUDGE = (
    "Noise in the reward is taken for an advantage. Make a judge greedy, and draw secrets from the seed."
)
_STEADY_THE_USER = "That suits a simulated user, at the cost of noisier advantages. Seed it from the task if you can."

_FIELD = re.compile(r'(?:^|")(\w+)"?: ', re.MULTILINE)
_USER_TOOLS = re.compile(r"(^|_)(ask|talk|speak|chat|respond|reply)($|_)|(message|tell|to)_(user|customer)")
_CLOCKS = re.compile(r"time|elapsed|duration|latency|seconds|_ms$|_at$")


def repeatable(survey: Survey) -> Finding:
    """Each episode was played alone. Its actions are now sent again, with the other tasks in play at the same time."""
    compared, source = 0, survey.source
    doubt, for_mcp = None, _ISOLATE if source.name == MCP else None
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
        trials = list(islice(cycle(differing), _TRIALS))
        if all(_repeats_with(player, source, original) for original, _ in trials):
            if all(_replays_as(source, original, original) for original, _ in trials):
                return Finding("repeatable", Status.FAIL, message, for_mcp or _KEEP_APART, fatal=True)
            if all(_replays_as(source, original, replay) for original, replay in trials):
                doubt = Finding("repeatable", Status.WARNING, message, _ONLY_YIELD)
                continue
        if noise := _noise(pairs, differing):
            doubt = Finding("repeatable", Status.WARNING, f"{message} {noise[0]}", noise[1])
            continue
        if is_url(source.name) and (name := _differing_field(first, again)):
            message += f" The field `{name}` differs."
            advice = f"If the model has no use for it, hide it with the argument hide={name}."
            if all(_CLOCKS.search(_differing_field(*pair) or "") for pair in differing):
                doubt = Finding("repeatable", Status.WARNING, message, advice)
                continue
            return Finding("repeatable", Status.FAIL, message, f"{advice} Otherwise: {_SEED_THE_SERVER}", fatal=True)
        advice = _SEED_THE_SERVER if is_url(source.name) else _SEED_IT
        return Finding("repeatable", Status.FAIL, message, for_mcp or advice, fatal=True)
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
            start = max(0, _agreeing(one, other) - 20)
            dots = "..." if start else ""
            return f"{what} was {dots + one[start : start + 60]!r}, then {dots + other[start : start + 60]!r}"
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


def _same_text(one: Episode, other: Episode) -> bool:
    return list(_shown(one)) == list(_shown(other))


def _agreeing(one: str, other: str) -> int:
    return sum(takewhile(bool, map(str.__eq__, one, other)))


def _differing_field(first: Episode, second: Episode) -> str | None:
    """The last `name: ` before the place where two episodes part."""
    for (_, one), (_, other) in zip(_shown(first), _shown(second), strict=False):
        if one != other:
            return next(reversed(_FIELD.findall(one[: _agreeing(one, other)])), None)
    return None


def _asks_the_user(reply: Reply) -> bool:
    return all(_USER_TOOLS.search(call.name) for call in reply.calls)


def _noise(pairs: Sequence[Pair], differing: Sequence[Pair]) -> tuple[str, str] | None:
    """Its size and what to do, if the task is the same and only a judge's reward or a simulated user's answers vary."""

    def task_of(episode: Episode, turns: int) -> object:
        called = [turn.results for turn in episode.turns[:turns] if not _asks_the_user(turn.reply)]
        return episode.opening, repr(episode.tools), called

    if any(task_of(one, len(other.turns)) != task_of(other, len(one.turns)) for one, other in differing):
        return None
    if any(
        one.score and other.score and one.score.solved != other.score.solved and _same_text(one, other)
        for one, other in differing
    ):
        return None  # The answer itself differs, as when a secret is drawn with no seed.
    gaps = [one.score.reward - other.score.reward for one, other in pairs if one.score and other.score]
    spread = math.sqrt(sum(gap**2 for gap in gaps) / max(2 * len(gaps), 1))
    judged = all(_same_text(one, other) for one, other in differing)
    size = f"The noise in the reward has a standard deviation of {spread:.3g}."
    return size, _STEADY_THE_JUDGE if judged else _STEADY_THE_USER


def _repeats_with(player: str, source: Source, original: Episode) -> bool:
    """Whether the player, alone again, takes the same actions and sees the same."""
    (again,) = play(source, Limited(PLAYERS[player], len(original.turns)), [original.task])
    return replies_of(again) == replies_of(original) and not difference(original, again)


def _replays_as(source: Source, original: Episode, expected: Episode) -> bool:
    (again,) = play(source, Saying({original.task.id: replies_of(original)}), [original.task])
    return not difference(expected, again)
