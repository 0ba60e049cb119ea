"""`evaluate`: policies on the same tasks, with intervals, and the paired difference of two."""

import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Literal

from drillyard.core.episode import Split
from drillyard.core.errors import InputError
from drillyard.core.textfile import user_path
from drillyard.evaluation.plays import check_key, choose_plays
from drillyard.pipeline.policies import check_policy, open_env, rollout_for
from drillyard.pipeline.unseen import leave_out_trained, was_evaluated_on
from drillyard.report.notebook import Evaluation
from drillyard.report.terminal import Terminal
from drillyard.rollout.policy import Policy
from drillyard.runs.files import replace_file, to_json, to_jsonl
from drillyard.runs.records import episode_metrics, record_of
from drillyard.runs.results import difference, require_a_score, result


def evaluate(
    env: str | os.PathLike[str] | Callable[..., Any],
    *policies: str | os.PathLike[str],
    env_args: Mapping[str, Any] | None = None,
    episodes: int | Literal["all"] = 48,
    split: Split = "eval",
    seed: int = 0,
    temperature: float | None = None,
    solved_at: float | None = None,
    by: str | None = None,
    out: str | os.PathLike[str] | None = None,
) -> dict[str, Any]:
    """Play each policy on the same tasks, and return what `drillyard eval --json` prints.

    A policy is "oracle", "novice", "random", a model's name or folder, a run folder, or an OpenAI-compatible URL.
    A run plays with its own limits and chat settings, but not its `env_args`. Beside a run, a model gets those limits
    and settings too, so that the two compare. With `solved_at`, a reward of at least that counts as solved.
    A model plays as it is exported: with no grammar, and greedily unless `temperature` or its run says otherwise.
    `by` is a key of the tasks' data, each value of which gets a figure. `out` is a new folder for the episodes.
    """
    names = [os.fspath(policy) for policy in policies]
    if not names:
        raise InputError("Give a policy: oracle, novice, random, a model, a run folder or an endpoint's URL.")
    if episodes != "all" and not (type(episodes) is int and episodes > 0):
        raise InputError(f'episodes must be a number above 0, or "all" (got {episodes!r}).')
    if split not in ("train", "eval"):
        raise InputError(f'split must be "train" or "eval" (got {split!r}).')
    if temperature is not None and not temperature >= 0:
        raise InputError(f"temperature must be 0 or more (got {temperature}).")
    (source, own), terminal = open_env(env, env_args, solved_at), Terminal()
    plays = choose_plays(source.tasks(split), episodes, seed)
    by = own.eval.by if by is None and own else by
    check_key([task for task, _ in plays], by, "by")
    recipes = [check_policy(name, source) for name in names]
    if split == "eval":
        for name, recipe in zip(names, recipes, strict=True):
            if recipe and not was_evaluated_on(name, [task for task, _ in plays]):
                leave_out_trained(source, name, recipe, episodes, seed)
                plays = choose_plays(source.tasks(split), episodes, seed)
    like = next((recipe for recipe in recipes if recipe), own)
    folder = None if out is None else _empty_folder(user_path(out))
    results, records = [], []
    for number, name in enumerate(names, 1):
        rollout = rollout_for(name, source, terminal, like=like, temperature=temperature)
        with terminal.progress(Path(name).name, len(plays)) as advance:
            played = rollout.episodes(plays, advance)
        about = {"policy": name, "decoding": _decoding(rollout.policy)}
        del rollout  # One model in memory at a time.
        records.append([record_of(episode, by) for episode in played])
        if folder:
            about["episodes_file"] = file = f"episodes-{number}.jsonl"
            replace_file(folder / file, to_jsonl(records[-1]))
        require_a_score(records[-1])
        results.append(about | episode_metrics(played) | result(records[-1]))
    found = Evaluation({"results": results} | ({"difference": difference(*records)} if len(names) == 2 else {}))
    if folder:
        replace_file(folder / "results.json", to_json(found, indent=2) + "\n")
    return found


def _decoding(policy: Policy) -> dict[str, Any] | None:
    """None for a scripted player. A local model keeps its temperature in `sampling`."""
    temperature = getattr(getattr(policy, "sampling", policy), "temperature", None)
    return None if temperature is None else {"temperature": temperature, "grammar": False}


def _empty_folder(path: Path) -> Path:
    try:
        path.mkdir(parents=True, exist_ok=True)
        if any(path.iterdir()):
            raise InputError(f"{path} is not empty. Give a new or empty folder as --out.")
    except OSError as error:
        raise InputError(f"Cannot make the folder {path}: {error.strerror}. Give another --out.") from error
    return path
