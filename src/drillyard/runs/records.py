"""An episode as it is stored, and the figures that sum up many of them."""

import json
from collections import Counter
from collections.abc import Iterator, Sequence
from math import isfinite
from pathlib import Path
from statistics import fmean
from typing import Any

from drillyard.core.episode import Episode, Outcome, Turn, text_of

Record = dict[str, Any]

# Where a stored record's text begins. No string can hold these bytes, as its quotes are escaped.
_TEXT = b', "opening": ['


def record_of(episode: Episode) -> Record:
    """`reward` is None for an excluded episode, and `solved` also where it was not reported.

    The text comes last, for `read_heads`.
    """
    score = episode.score
    return {
        "task": episode.task.id,
        **({"env": episode.env} if episode.env else {}),
        "difficulty": episode.task.difficulty,
        "outcome": episode.outcome.value,
        "reward": score.reward if score else None,
        "solved": score.solved if score and score.judged else None,
        "parts": dict(score.parts) if score else {},
        **({"logged": dict(score.logged)} if score and score.logged else {}),
        "error": episode.error,
        "opening": [{"role": message["role"], "content": text_of(message)} for message in episode.opening],
        "turns": [_turn(turn) for turn in episode.turns],
    }


def read_heads(path: Path) -> Iterator[tuple[int, Record]]:
    """Each whole line's place in the file, and its record less `opening` and `turns`, which are slow to parse."""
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


def _mean(values: Sequence[float]) -> float | None:
    return fmean(values) if values else None
