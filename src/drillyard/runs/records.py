"""An episode as it is stored, and the figures that sum up many of them."""

import json
from collections import Counter
from collections.abc import Iterator, Sequence
from math import isfinite
from pathlib import Path
from statistics import fmean
from typing import Any

from drillyard.core.episode import Episode, MixedTask, Outcome, Turn, text_of

Record = dict[str, Any]

# Where a stored record's text begins. No string can hold these bytes, as its quotes are escaped.
_TEXT = b', "opening": ['


def record_of(episode: Episode, by: str | None = None) -> Record:
    """`reward` is None for an excluded episode, and `solved` also where it was not reported.

    `by` is a key of the task's data, whose value is recorded. The text comes last, for `read_heads`.
    """
    score, task = episode.score, episode.task
    cluster = (task.own if isinstance(task, MixedTask) else task).cluster
    return {
        "task": task.id,
        **({"env": episode.env} if episode.env else {}),
        **({"cluster": str(cluster)} if cluster else {}),
        **({"by": {by: _label(task.value_of(by))}} if by else {}),
        "difficulty": task.difficulty,
        "outcome": episode.outcome.value,
        "reward": score.reward if score else None,
        "solved": score.solved if score and score.judged else None,
        "parts": dict(score.parts) if score else {},
        **({"logged": dict(score.logged)} if score and score.logged else {}),
        "error": episode.error,
        "opening": [{"role": message["role"], "content": text_of(message)} for message in episode.opening],
        "tools": list(episode.tools),
        "turns": [_turn(turn) for turn in episode.turns],
    }


def read_heads(path: Path) -> Iterator[tuple[int, Record]]:
    """Each whole line's place in the file, and its record less the text, which is slow to parse."""
    if not path.exists():
        return
    with path.open("rb") as file:
        place = 0
        for line in file:
            if line.endswith(b"\n"):
                end = line.find(_TEXT)
                yield place, json.loads((line if end < 0 else line[:end] + b"}").decode())
            place += len(line)


def read_record(path: Path, place: int) -> Record:
    with path.open("rb") as file:
        file.seek(place)
        return json.loads(file.readline())


def episode_metrics(episodes: Sequence[Episode]) -> dict[str, Any]:
    """Means are over the episodes that have a score, and None if none has."""
    envs = dict.fromkeys(episode.env for episode in episodes if episode.env)
    by_env = {env: _metrics([episode for episode in episodes if episode.env == env]) for env in envs}
    logs = [episode.score.logged for episode in episodes if episode.score]
    numbers = [(name, value) for log in logs for name, value in log.items() if isinstance(value, int | float)]
    logged = {name: fmean(value for other, value in numbers if other == name) for name in dict(numbers)}
    return _metrics(episodes) | ({"by_env": by_env} if by_env else {}) | ({"logged": logged} if logged else {})


def _metrics(episodes: Sequence[Episode]) -> dict[str, Any]:
    scored = [episode for episode in episodes if episode.score]
    scores = [episode.score for episode in episodes if episode.score]
    turns = [turn for episode in scored for turn in episode.turns]
    causes = Counter(episode.error for episode in episodes if episode.error)
    malformed = [e.score for e in scored if e.score and e.turns and not any(turn.well_formed for turn in e.turns)]
    lowest = min((score.reward for score in scores), default=0.0)
    names = dict.fromkeys(name for score in scores for name in score.parts)
    return {
        "reward": _mean([score.reward for score in scores]),
        "solved": _mean([score.solved for score in scores]) if any(score.judged for score in scores) else None,
        "parts": {name: fmean(score.parts.get(name, 0.0) for score in scores) for name in names},
        "episodes": len(episodes),
        "errors": len(episodes) - len(scored),
        "too_long": sum(episode.outcome == Outcome.PROMPT_TOO_LONG for episode in episodes),
        "commonest_error": causes.most_common(1)[0][0] if causes else None,
        "turns": _mean([len(episode.turns) for episode in scored]),
        "sampled_tokens": sum(len(turn.sampled_tokens) for turn in turns),
        "well_formed": _mean([turn.well_formed for turn in turns]),
        # The share of episodes with no well-formed turn at all that were solved, or paid more than the worst one.
        "malformed_paid": sum(s.solved or s.reward > max(lowest, 0) for s in malformed) / len(scored)
        if scored
        else None,
        "out_of_turns": _mean([episode.outcome == Outcome.OUT_OF_TURNS for episode in scored]),
        "out_of_tokens": _mean([episode.outcome == Outcome.OUT_OF_TOKENS for episode in scored]),
        # The mean surprise of a sampled token estimates the policy's entropy, at no cost.
        "entropy": _mean([-logprob for turn in turns for logprob in turn.sampler_logprobs if isfinite(logprob)]),
    }


def _turn(turn: Turn) -> dict[str, Any]:
    return {
        "raw": turn.raw,
        "text": turn.reply.text,
        "calls": [{"name": call.name, "arguments": call.arguments, "error": call.error} for call in turn.reply.calls],
        "results": [text_of(message) for message in turn.results],
        "well_formed": turn.well_formed,
        "cut": turn.cut,
        "context_tokens": len(turn.context_tokens),
        "sampled_tokens": len(turn.sampled_tokens),
    }


def _label(value: Any) -> str:
    return "(none)" if value is None else value if isinstance(value, str) else json.dumps(value, default=str)


def _mean(values: Sequence[float]) -> float | None:
    return fmean(values) if values else None
