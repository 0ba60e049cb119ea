"""`evaluate`: policies on the same tasks, with intervals, and the paired difference of two."""

import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Literal

from drillyard.core.episode import Split
from drillyard.core.errors import InputError
from drillyard.evaluation.plays import choose_plays
from drillyard.pipeline.policies import check_policy, open_env, rollout_for
from drillyard.report.notebook import Evaluation
from drillyard.report.terminal import Terminal
from drillyard.runs.records import episode_metrics, record_of
from drillyard.runs.results import difference, result


def evaluate(
    env: str | os.PathLike[str] | Callable[..., Any],
    *policies: str | os.PathLike[str],
    env_args: Mapping[str, Any] | None = None,
    episodes: int | Literal["all"] = 48,
    split: Split = "eval",
    seed: int = 0,
    temperature: float | None = None,
    solved_at: float | None = None,
) -> dict[str, Any]:
    """Play each policy on the same tasks, and return what `drillyard eval --json` prints.

    A policy is "oracle", "novice", "random", a model's name or folder, a run folder, or an OpenAI-compatible URL.
    A run plays with its own limits and chat settings, but not its `env_args`. Beside a run, a model gets those limits
    and settings too, so that the two compare. With `solved_at`, a reward of at least that counts as solved.
    """
    names = [os.fspath(policy) for policy in policies]
    if not names:
        raise InputError("Give a policy: oracle, novice, random, a model, a run folder or an endpoint's URL.")
    if episodes != "all" and not (isinstance(episodes, int) and episodes > 0):
        raise InputError(f'episodes must be a number above 0, or "all" (got {episodes!r}).')
    if split not in ("train", "eval"):
        raise InputError(f'split must be "train" or "eval" (got {split!r}).')
    if temperature is not None and not temperature >= 0:
        raise InputError(f"temperature must be 0 or more (got {temperature}).")
    (source, own), terminal = open_env(env, env_args, solved_at), Terminal()
    plays = choose_plays(source.tasks(split), episodes, seed)
    recipes = [check_policy(name, source) for name in names]
    like = next((recipe for recipe in recipes if recipe), own)
    results, records = [], []
    for name in names:
        rollout = rollout_for(name, source, terminal, like=like, temperature=temperature)
        with terminal.progress(Path(name).name, len(plays)) as advance:
            played = rollout.episodes(plays, advance)
        del rollout  # One model in memory at a time.
        records.append([record_of(episode) for episode in played])
        results.append({"policy": name} | episode_metrics(played) | result(records[-1]))
    return Evaluation({"results": results} | ({"difference": difference(*records)} if len(names) == 2 else {}))
