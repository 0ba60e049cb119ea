"""Before a run goes on, a few of its stored episodes are played again. That notices what no file's hash can."""

import math
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from typing import Any, NoReturn

from drillyard.core.episode import Episode, Reply, Task, ToolCall, Turn, text_of
from drillyard.core.errors import InputError
from drillyard.evaluation.audit.probes import Replaying
from drillyard.interop.sources import Source
from drillyard.rollout.loop import Rollout
from drillyard.runs.folder import RunFolder
from drillyard.runs.records import Record

_EPISODES = 8
_READ_OF_EACH_FILE = 500


def check_stored_episodes(run: RunFolder, source: Source, phase_sources: Mapping[str, Source]) -> None:
    """Refuse to resume if the same actions now get another opening or reward."""
    for name, member in source.members().items():
        # A built-in's files are hashed, and a new release is no edit. Models' answers cannot be had again for free.
        if member.built_in or member.make_env.user:
            continue
        for own, task, record in _varied(list(_stored(run, source, phase_sources, name))):
            if change := _change(own, task, record):
                raise InputError(
                    f"The environment or its reward has changed since {run.path} began: for the same actions in task "
                    f"{record['task']!r}, {change}. Restore it to resume, or give another --out. If that varies of "
                    'itself, set waive = ["repeatable"].'
                )


def _stored(
    run: RunFolder, source: Source, phase_sources: Mapping[str, Source], name: str
) -> Iterator[tuple[Source, Task, Record]]:
    """Reward functions may compare a group or count the steps, so only the baseline's episodes say anything of them."""
    files = [(source, "baseline", "eval")]
    if not source.members()[name].make_env.compares:
        files += [(source, stage["name"], "eval") for stage in run.stages()[1:]]
        files += [(own, stage, "train") for stage, own in phase_sources.items()]
    for whole, stage, split in files:
        member, prefix = whole.members()[name], f"{name}/" * bool(name)
        records = [r for r in islice(run.episodes(stage, split), _READ_OF_EACH_FILE) if r["reward"] is not None]
        tasks = {prefix + t.id: t for t in member.tasks("eval" if split == "eval" else "train")} if records else {}
        yield from ((member, tasks[record["task"]], record) for record in records if record["task"] in tasks)


def _varied(stored: Sequence[tuple[Source, Task, Record]]) -> list[tuple[Source, Task, Record]]:
    """From the lowest reward to the highest, since an edit may touch only some outcomes."""
    by_score = {(record["reward"], repr(record["parts"])): (source, task, record) for source, task, record in stored}
    ranked = [by_score[score] for score in sorted(by_score)]
    places = {round(step * (len(ranked) - 1) / (_EPISODES - 1)) for step in range(_EPISODES)} if ranked else ()
    return [ranked[place] for place in sorted(places)]


def _change(source: Source, task: Task, record: Record) -> str | None:
    """A difference counts only if it is the same each time, and whatever stands in for what is not stored."""
    first = _difference(source, record, _replay(source, task, record, other=False))
    again = (_difference(source, record, _replay(source, task, record, other=bool(n % 2))) for n in range(5))
    return first if first and all(found == first for found in again) else None


def _difference(source: Source, record: Record, episode: Episode) -> str | None:
    for before, now in zip(record["opening"], map(text_of, episode.opening), strict=False):
        if before["content"] != now:
            return f"the opening was {before['content']!r:.80}, and is now {now!r:.80}"
    if episode.score is None:
        return None
    # Judges are not asked again, so beside them only the environment's own named parts are compared.
    rewards = [
        (f"the part {n!r}", record["parts"][n], v) for n, v in episode.score.parts.items() if n in record["parts"]
    ]
    rewards += [] if source.make_env.has_judges else [("the reward", record["reward"], episode.score.reward)]
    for what, was, is_now in rewards:
        if not math.isclose(was, is_now, rel_tol=1e-6, abs_tol=1e-9):
            return f"{what} was {was:.7g}, and is now {is_now:.7g}"
    return None


def _replay(source: Source, task: Task, record: Record, *, other: bool) -> Episode:
    """The model's reasoning and tokens are not stored. Each has two stand-ins, and this may take the `other`."""
    token: Any = _Unreadable() if other else 0
    turns = [
        Turn(
            reply=Reply(
                text=turn["text"],
                calls=tuple(ToolCall(**call) for call in turn["calls"]),
                reasoning=turn["raw"] * other,
            ),
            raw=turn["raw"],
            cut=turn["cut"],
            context_tokens=(token,) * turn["context_tokens"],
            sampled_tokens=(token,) * turn["sampled_tokens"],
        )
        for turn in record["turns"]
    ]
    rollout = Rollout(make_env=source.make_env.without_models(), policy=Replaying([turns]), max_turns=len(turns) + 1)
    return rollout.episodes([(task, 0)])[0]


class _Unreadable:
    """A token that fails any reward that does more than count it."""

    def __eq__(self, other: object) -> NoReturn:
        raise LookupError("a stored episode has no tokens")

    __hash__ = None  # type: ignore[assignment]
