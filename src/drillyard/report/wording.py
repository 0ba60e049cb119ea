"""Figures as short phrases, the same in the terminal and the report."""

import json
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any

Interval = Mapping[str, Any]

ENDINGS = ("solved", "not solved", "finished", "out of turns", "out of tokens", "excluded")
# The other ways in which a stage is evaluated, by their keys in the summary.
WAYS = {"greedy": "greedy", "no_grammar": "without the grammar"}


def reward_text(interval: Interval | None, sign: str = "") -> str:
    return _interval(interval, f"{sign}.3f")


def rate_text(interval: Interval | None, sign: str = "") -> str:
    return _interval(interval, f"{sign}.0%")


def solved_text(interval: Interval | None, sign: str = "") -> str:
    return rate_text(interval, sign) if interval else "not reported"


def results_heading(stages: Sequence[Mapping[str, Any]]) -> str:
    one_task = any(stage.get("one_task") for stage in stages)
    return f"On {'the one task, which was also trained on' if one_task else 'held-out tasks'}, with 95% intervals:"


def change(interval: Interval | None) -> str:
    """What a paired interval lets one say."""
    if interval is not None and interval["low"] is not None:
        if interval["low"] > 0:
            return "better"
        if interval["high"] < 0:
            return "worse"
    return "no detectable change"


def gain_text(gain: Mapping[str, Any] | None) -> str:
    if gain is None:
        return "no task was scored in both"
    reward, solved = reward_text(gain["reward"], "+"), solved_text(gain["solved"], "+")
    by_env = "".join(f"; on {env}: {gain_text(own)}" for env, own in gain.get("by_env", {}).items())
    return f"{change(gain['reward'])}, reward {reward}, solved {solved}{by_env}"


def forgotten(gain: Mapping[str, Any] | None) -> str:
    """The environments that got worse, which a gain on the others could hide."""
    gains = gain.get("by_env", {}) if gain else {}
    return ", ".join(env for env, own in gains.items() if own and change(own["reward"]) == "worse")


def figures_text(result: Mapping[str, Any]) -> str:
    return f"reward {reward_text(result['reward'])}, solved {solved_text(result['solved'])}"


def result_text(result: Mapping[str, Any]) -> str:
    text = figures_text(result)
    if result["well_formed"] is not None:
        text += f", {result['well_formed']:.0%} of turns well-formed"
    if result["errors"]:
        text += f"; {result['errors']} of {result['episodes']} episodes excluded ({result['commonest_error']})"
    return text


def moment(stage: str, step: int | None) -> str:
    """When an evaluation was made: in mid-stage, or with no step at the stage's end."""
    return stage if step is None else f"{stage}, step {step}"


def stage_line(stage: Mapping[str, Any]) -> str:
    return f"{stage['name']}: {result_text(stage) if stage['reward'] else 'done, not evaluated'}"


def stage_lines(stage: Mapping[str, Any]) -> list[str]:
    """`stage_line`, then the figures for each environment, each difficulty and each other way of playing."""
    parts = [*stage.get("by_difficulty", {}).items(), *details(stage)]
    return [stage_line(stage), *(f"  {name}: {figures_text(part)}" for name, part in parts)]


def details(stage: Mapping[str, Any]) -> list[tuple[str, Mapping[str, Any]]]:
    """The result on each environment, and in each other way of playing."""
    return [*stage.get("by_env", {}).items(), *((name, stage[way]) for way, name in WAYS.items() if way in stage)]


def verdicts(stages: Sequence[Mapping[str, Any]]) -> list[str]:
    """Each stage against the one before."""
    pairs = pairwise(stages)
    return [f"{new['name']} against {old['name']}: {verdict(new)}" for old, new in pairs if new["reward"]]


def verdict(stage: Mapping[str, Any]) -> str:
    sampled, greedy = stage["gain"], stage.get("greedy", {}).get("gain")
    lost = f" It got worse on {forgotten(sampled)}." if forgotten(sampled) else ""
    if not (sampled and greedy):
        return gain_text(sampled) + "." * bool(lost) + lost
    only_sampled = change(sampled["reward"]) == "better" != change(greedy["reward"])
    caveat = " The gain is shown only under sampling." if only_sampled else ""
    return f"{gain_text(sampled)}. Greedy: {gain_text(greedy)}.{caveat}{lost}"


def step_line(metrics: Mapping[str, Any]) -> str:
    if metrics["kind"] == "warmup":
        return f"loss {metrics['loss']:.3f}"
    if metrics["kind"] == "dpo":
        accuracy = f"  accuracy {metrics['accuracy']:.0%}" if metrics["pairs"] else ""
        return f"loss {metrics['loss']:.3f}{accuracy}  skipped pairs {metrics['skipped_pairs']}"
    if metrics["reward"] is None:
        return "every episode failed"
    shares = {"solved": "solved", "flat groups": "flat_groups", "well-formed": "well_formed"}
    figures = [f"{name} {metrics[key]:.0%}" for name, key in shares.items() if metrics[key] is not None]
    errors = [f"errors {metrics['errors']}"] if metrics["errors"] else []
    return "  ".join([f"reward {metrics['reward']:.3f}", *figures, *errors])


def ending(record: Mapping[str, Any]) -> str:
    """One of `ENDINGS`."""
    if record["reward"] is None:
        return "excluded"
    if (record["solved"] or 0) > 0.5:
        return "solved"
    failed = record["outcome"] == "finished" and record["solved"] is not None
    return "not solved" if failed else record["outcome"].replace("_", " ")


def messages(record: Mapping[str, Any]) -> list[tuple[str, str]]:
    """An episode as (speaker, text). The model's text is as it was sampled, so that a malformed call can be seen."""
    said = [(message["role"], message["content"]) for message in record["opening"]]
    for turn in record["turns"]:
        calls = [f"{call['name']} {json.dumps(call['arguments'], default=str)}" for call in turn["calls"]]
        said.append(("model", turn["raw"] or "\n".join(filter(None, [turn["text"], *calls]))))
        said += [("environment", result) for result in turn["results"]]
    return said


def _interval(interval: Interval | None, spec: str) -> str:
    if interval is None:
        return "-"
    if interval["low"] is None:
        return f"{interval['mean']:{spec}} [one task: no interval]"
    return f"{interval['mean']:{spec}} [{interval['low']:{spec}}, {interval['high']:{spec}}]"
