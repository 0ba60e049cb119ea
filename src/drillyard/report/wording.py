"""Figures as short phrases, the same in the terminal and the report."""

import json
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any

from drillyard.runs.results import MOST_EXCLUDED

Interval = Mapping[str, Any]

# The kinds of stage in which the model learns from its own episodes, token by token.
ON_POLICY = ("distill", "grpo")
ENDINGS = ("solved", "not solved", "finished", "out of turns", "out of tokens", "excluded")

_MOST_VALUES = 40  # Lines in a terminal for one key. The summary has them all.


def reward_text(interval: Interval | None, sign: str = "") -> str:
    return _interval(interval, f"{sign}.3f")


def rate_text(interval: Interval | None, sign: str = "") -> str:
    return _interval(interval, f"{sign}.0%")


def solved_text(interval: Interval | None, sign: str = "") -> str:
    return rate_text(interval, sign) if interval else "not reported"


def decoding_text(result: Mapping[str, Any]) -> str:
    """How a result was played. Nothing for a scripted player or preference pairs."""
    if not (decoding := result.get("decoding")):
        return ""
    drawn = f"sampled at temperature {decoding['temperature']:g}" if decoding["temperature"] else "greedy"
    return f"{drawn}, {'with the grammar' if decoding['grammar'] else 'no grammar'}"


def tasks_text(stages: Sequence[Mapping[str, Any]]) -> str:
    return "tasks that were also trained on" if any(stage.get("one_task") for stage in stages) else "held-out tasks"


def results_heading(stages: Sequence[Mapping[str, Any]]) -> str:
    if not any(stage.get("episodes") or stage.get("also") for stage in stages):
        return "On held-out conversations:" if any("held_out_loss" in stage for stage in stages) else "Stages:"
    played = next(filter(None, map(decoding_text, stages)), "")
    return f"On {tasks_text(stages)}{played and f', as the model is exported ({played})'}, with 95% intervals:"


def change(interval: Interval | None) -> str:
    """What a paired interval lets one say."""
    if interval is not None and interval["low"] is not None:
        if interval["low"] > 0:
            return "better"
        if interval["high"] < 0:
            return "worse"
    return "no detectable change"


def judgement(gain: Mapping[str, Any]) -> str:
    """What the reward and the solve rate together let one say."""
    if gain.get("excluded", 0) > MOST_EXCLUDED:
        return "no verdict"
    moved = {change(gain["reward"]), change(gain["solved"])} - {"no detectable change"}
    return "mixed" if len(moved) > 1 else next(iter(moved), "no detectable change")


def gain_text(gain: Mapping[str, Any] | None) -> str:
    if gain is None:
        return "no task was scored in both"
    if judgement(gain) == "no verdict":
        return f"no verdict, as {gain['excluded']:.0%} of one side's episodes were excluded"
    reward, solved = reward_text(gain["reward"], "+"), solved_text(gain["solved"], "+")
    excluded = f" ({gain['excluded']:.1%} of one side's episodes excluded)" if "excluded" in gain else ""
    by_env = "".join(f"; on {env}: {gain_text(own)}" for env, own in gain.get("by_env", {}).items())
    return f"{judgement(gain)}, reward {reward}, solved {solved}{excluded}{by_env}"


def forgotten(gain: Mapping[str, Any] | None) -> str:
    """The environments that got worse, which a gain on the others could hide."""
    gains = gain.get("by_env", {}) if gain else {}
    return ", ".join(env for env, own in gains.items() if own and judgement(own) == "worse")


def excluded_text(result: Mapping[str, Any]) -> str:
    return f"{result['errors']} of {result['episodes']} episodes excluded" if result.get("errors") else ""


def figures_text(result: Mapping[str, Any], detail: str = "") -> str:
    """No figure is given without its exclusions."""
    text = f"reward {reward_text(result['reward'])}, solved {solved_text(result['solved'])}{detail}"
    return "; ".join(filter(None, [text if result["reward"] else "no score", excluded_text(result)]))


def result_text(result: Mapping[str, Any]) -> str:
    share = result["well_formed"]
    text = figures_text(result, "" if share is None else f", {share:.0%} of turns well-formed")
    return f"{text} ({result['commonest_error']})" if result["errors"] else text


def policy_line(result: Mapping[str, Any]) -> str:
    played = decoding_text(result)
    return f"{result['policy']}{played and f' ({played})'}: {result_text(result)}"


def moment(stage: str, step: int | None) -> str:
    """When an evaluation was made: in mid-stage, or with no step at the stage's end."""
    return stage if step is None else f"{stage}, step {step}"


def stage_line(stage: Mapping[str, Any]) -> str:
    if stage.get("episodes"):
        return f"{stage['name']}: {result_text(stage)}"
    if stage.get("held_out_loss") is not None:
        return f"{stage['name']}: held-out loss {stage['held_out_loss']:.3f} nats a token"
    return f"{stage['name']}: done, not evaluated{' as exported' * ('also' in stage)}"


def stage_lines(stage: Mapping[str, Any]) -> list[str]:
    """`stage_line`, then its parts, then the other ways in which it was played."""
    others = [f"  also {name}: {figures_text(found)}" for name, found in other_modes(stage)]
    return [stage_line(stage), *breakdown_lines(stage), *others]


def breakdown_lines(result: Mapping[str, Any]) -> list[str]:
    """The figures for each environment, each difficulty, and each value of `eval.by`."""
    by = result.get("by", {})
    parts = [
        *result.get("by_env", {}).items(),
        *({} if "difficulty" in by else result.get("by_difficulty", {})).items(),
    ]
    lines = [f"  {name}: {figures_text(part)}" for name, part in parts]
    for key, values in by.items():
        commonest = sorted(values, key=lambda value: -values[value]["episodes"])[:_MOST_VALUES]
        lines += [
            f"  {key} = {v:.80}: {figures_text(values[v])}, n = {values[v]['episodes']}" for v in sorted(commonest)
        ]
        lines += [f"  and {len(values) - len(commonest)} rarer values of {key}"] * (len(values) > len(commonest))
    return lines


def other_modes(stage: Mapping[str, Any]) -> list[tuple[str, Mapping[str, Any]]]:
    return [(decoding_text(found), found) for found in stage.get("also", {}).values()]


def verdicts(stages: Sequence[Mapping[str, Any]]) -> list[str]:
    """Each stage against the one before, and the last against the first. All are of the model as it is exported."""
    pairs = [(old, new) for old, new in pairwise(stages) if old.get("episodes") and new.get("episodes")]
    lines = [f"{new['name']} against {old['name']}: {verdict(new)}" for old, new in pairs]
    if pairs and (overall := pairs[-1][1].get("overall")) and overall["against"] != pairs[-1][0]["name"]:
        lines.append(f"In all, {pairs[-1][1]['name']} against {overall['against']}: {gain_text(overall)}")
    return lines


def verdict(stage: Mapping[str, Any]) -> str:
    gain = stage["gain"]
    notes = [f"It got worse on {forgotten(gain)}."] if forgotten(gain) else []
    better = [name for name, found in other_modes(stage) if found["gain"] and judgement(found["gain"]) == "better"]
    if better and not (gain and judgement(gain) == "better"):
        notes.append(f"It is better only in a way that the export is not played ({'; '.join(better)}).")
    return gain_text(gain) + "." * bool(notes) + "".join(f" {note}" for note in notes)


def step_line(metrics: Mapping[str, Any]) -> str:
    if metrics["kind"] == "warmup":
        return f"loss {metrics['loss']:.3f}"
    if metrics["kind"] == "dpo":
        accuracy = f"  accuracy {metrics['accuracy']:.0%}" if metrics["pairs"] else ""
        return f"loss {metrics['loss']:.3f}{accuracy}  skipped pairs {metrics['skipped_pairs']}"
    if metrics["reward"] is None:
        return "every episode failed"
    shares = {"solved": "solved", "flat groups": "flat_groups", "well-formed": "well_formed"}
    figures = [f"{name} {metrics[key]:.0%}" for name, key in shares.items() if metrics.get(key) is not None]
    figures += [f"KL {metrics['teacher_kl']:.3f}"] if metrics.get("teacher_kl") is not None else []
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


def endings(record: Mapping[str, Any]) -> tuple[str, ...]:
    """Every one of `ENDINGS` that holds: an episode that was cut off may yet be solved."""
    cut = record["outcome"] in ("out_of_turns", "out_of_tokens")
    return tuple(dict.fromkeys([ending(record), *[record["outcome"].replace("_", " ")] * cut]))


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
