"""What the metrics say is going wrong, in words, with what to do.

A warning states a fact about one step. A diagnosis rests on several, because one step of a healthy run can look like
anything.
"""

import math
from collections.abc import Mapping, Sequence
from statistics import fmean, median, variance
from typing import Any

Row = Mapping[str, Any]

_WINDOW = 6  # Steps. A diagnosis is about the latest of them, so it ends when its fault does.
_FEWEST_STEPS, _FEWEST_EPISODES = 3, 48  # Enough to speak before the window is full.
_TREND_STEPS = 10

# Not every environment has an oracle, so this names the teachers that any can have.
_WARM_UP = "warm up (warmup.steps) on a stronger player (warmup.teacher) or on conversations of your own (warmup.data)"
_MORE_TOKENS = f"Raise grpo.max_turn_tokens or grpo.max_episode_tokens, or {_WARM_UP}."
_EASIER = f"Use easier tasks, reward partial progress, or {_WARM_UP}."
_STEADIER = "lower the learning rate or use a wider compute.dtype."


def step_warnings(metrics: Row) -> dict[str, str]:
    """By topic."""
    warnings = {}
    if metrics.get("errors"):
        warnings["errors"] = f"{metrics['errors']} episodes were excluded, not scored: {metrics['commonest_error']}"
    if metrics.get("out_of_tokens") == 1:
        warnings["cut"] = f"Every episode of step {metrics['step']} was cut off. {_MORE_TOKENS}"
    if metrics["kind"] == "warmup" and metrics["too_long"]:
        warnings["too_long"] = (
            f"{metrics['too_long']} demonstrations were skipped: their prompts fill grpo.max_episode_tokens."
        )
    if metrics.get("skipped_update"):
        warnings["gradient"] = (
            f"The gradient of step {metrics['step']} was not finite, so the weights were left alone. "
            f"If that goes on, {_STEADIER}"
        )
    return warnings


def can_diagnose(steps: Sequence[Row]) -> bool:
    """Whether a stage's steps are enough to go on."""
    played = [row["episodes"] for row in steps[-_WINDOW:] if row["kind"] == "grpo"]
    return len(played) == _WINDOW or (len(played) >= _FEWEST_STEPS and sum(played) >= _FEWEST_EPISODES)


def mastered(steps: Sequence[Row], solvable: bool) -> bool:
    """Whether the latest steps are about as good as can be. Flat groups and low entropy are then no fault.

    Where nothing is called solved, the top is taken to be a reward of 1, or the stage's best step if that is higher.
    """
    scored = [row for row in steps if row["kind"] == "grpo" and row["reward"] is not None]
    if not (latest := scored[-_FEWEST_STEPS:]):
        return False
    if solvable:
        return _mean(latest, "solved") >= 0.9
    return _mean(latest, "reward") >= 0.95 * max(1.0, *(row["reward"] for row in scored))


def plain_facts(steps: Sequence[Row], limits: Mapping[str, Any], solvable: bool = True) -> dict[str, str]:
    """What can be said of a stage with too few steps for a diagnosis. `limits` are its settings."""
    scored = [row for row in steps if row["kind"] == "grpo" and row["reward"] is not None]
    found, count = {}, sum(row["episodes"] - row["errors"] for row in scored)
    same = all(row["flat_groups"] == 1 and row["reward"] == scored[0]["reward"] for row in scored)
    if scored and same and not mastered(scored, solvable):
        found["flat"] = f"All {count} episodes scored {scored[0]['reward']:.3g}. No reward told them apart. {_EASIER}"
    if scored and (share := _mean(scored, "out_of_tokens")) > 0.5:
        found["cut"] = f"Most episodes were cut off. {share:.0%} ran out of tokens{_limits(limits)}. {_MORE_TOKENS}"
    return found


def diagnose(steps: Sequence[Row], *, solvable: bool = True, limits: Mapping[str, Any] = {}) -> dict[str, str]:
    """The faults of one stage as its steps stand, by topic. Each text opens with a sentence that can stand alone.

    `solvable` is False where the environment may not report `solved` at all, so that a rate of 0 says nothing.
    """
    if not can_diagnose(steps):
        return {}
    scored = [row for row in steps if row["reward"] is not None]
    found = _broken(steps[-_WINDOW:])
    if can_diagnose(scored):
        recent = scored[-_WINDOW:]
        found |= {} if mastered(scored, solvable) else _flat(recent, solvable) | _collapse(scored, solvable)
        found |= _cut(recent, limits) | _malformed(scored) | _disagreement(recent)
        found |= _hollow_reward(scored) if solvable else {}
    return found


def _broken(recent: Sequence[Row]) -> dict[str, str]:
    found = {}
    if (share := median(row["errors"] / row["episodes"] for row in recent)) >= 0.1:
        cause = next(row["commonest_error"] for row in reversed(recent) if row["errors"])
        found["excluded"] = (
            f"Episodes keep being excluded. About {share:.0%} of each step have no score, and teach nothing: {cause}"
        )
    if (skipped := sum(bool(row.get("skipped_update")) for row in recent)) > len(recent) / 2:
        found["skipped"] = (
            f"Updates are being skipped. The gradient was not finite in {skipped} of the last {len(recent)} steps: "
            + _STEADIER
        )
    return found


def _flat(recent: Sequence[Row], solvable: bool) -> dict[str, str]:
    def evidence(key: str) -> str:
        return f"In the last {len(recent)} steps, {_mean(recent, key):.0%} of groups"

    if solvable and _mean(recent, "flat_all_failed") >= 0.8:
        return {
            "all_failed": f"Groups are flat because all episodes fail. {evidence('flat_all_failed')} had one reward "
            f"and no solved episode, so they taught nothing. {_EASIER}"
        }
    if _mean(recent, "flat_groups") >= 0.9:
        return {
            "flat": f"Groups are flat: the episodes of a task all get the same reward. {evidence('flat_groups')} "
            'taught nothing. Raise grpo.temperature or grpo.group_size, or set grpo.task_sampling = "learnable".'
            + ("" if solvable else f" If that reward is low, {_WARM_UP}.")
        }
    return {}


def _limits(limits: Mapping[str, Any], keys: Sequence[str] = ("max_turn_tokens", "max_episode_tokens")) -> str:
    said = " and ".join(f"{key} = {limits[key]}" for key in keys if key in limits)
    return said and f", at {said}"


def _cut(recent: Sequence[Row], limits: Mapping[str, Any]) -> dict[str, str]:
    found = {}
    if (share := median(row["out_of_tokens"] for row in recent)) >= 0.25:
        found["cut"] = (
            f"Episodes are being cut off. About {share:.0%} of each step run out of tokens{_limits(limits)}. "
            + _MORE_TOKENS
        )
    if (share := median(row["out_of_turns"] for row in recent)) >= 0.5:
        found["turns"] = (
            f"Episodes are being cut off by the turn limit. About {share:.0%} of each step never finish"
            f"{_limits(limits, ['max_turns'])}. Raise grpo.max_turns, or {_WARM_UP}."
        )
    return found


def _collapse(steps: Sequence[Row], solvable: bool) -> dict[str, str]:
    """Low entropy by token is no fault, as most of a tool call is boilerplate. Nor is being sure and right."""
    steps = [row for row in steps if row["entropy"] is not None]
    if not can_diagnose(steps):
        return {}
    recent = steps[-_WINDOW:]
    first, now = (median(row["entropy"] for row in rows) for rows in (steps[:_WINDOW], recent))
    by_episode = median(row["entropy"] * row["sampled_tokens"] / (row["episodes"] - row["errors"]) for row in recent)
    solved = _mean(recent, "solved")
    if not ((by_episode < 0.1 and solved < 0.9) or (now < min(0.05, first / 10) and solved < 0.7)):
        return {}
    unsure = f"at a reward of {_mean(recent, 'reward'):.3g}. That is no fault if the reward can go no higher"
    standing = f"while it solves {solved:.0%}" if solvable else unsure
    return {
        "entropy": f"Entropy has collapsed. It is {now:.2g} nats a token (at first {first:.2g}), so the model has "
        f"stopped trying other things {standing}. Lower grpo.learning_rate, raise grpo.temperature "
        "or grpo.epsilon_high, or add a KL term with grpo.beta."
    }


def _hollow_reward(steps: Sequence[Row]) -> dict[str, str]:
    """The stage's second half against its first."""
    if len(steps) < _TREND_STEPS:
        return {}
    half = len(steps) // 2
    early, late = steps[:half], steps[-half:]
    noise = math.sqrt(sum(variance(row["reward"] for row in rows) for rows in (early, late)) / half)
    (reward, new_reward), (solved, new_solved) = ((_mean(early, key), _mean(late, key)) for key in ("reward", "solved"))
    if new_reward - reward <= 3 * noise + 1e-9 or new_solved - solved > 0.02 or new_solved >= 0.9:
        return {}
    rises = {name: _part(late, name) - _part(early, name) for row in late for name in row["parts"]}
    source = f", most of all from the part {max(rises, key=lambda name: rises[name])!r}" if len(rises) > 1 else ""
    return {
        "hollow": f"Reward rises while the solve rate does not. Reward went from {reward:.3f} to {new_reward:.3f}"
        f"{source}; solved went from {solved:.0%} to {new_solved:.0%}. Read some late episodes: the model may be "
        "earning reward without doing the task."
    }


def _malformed(steps: Sequence[Row]) -> dict[str, str]:
    found, recent = {}, steps[-_WINDOW:]
    if (paid := _mean(recent, "malformed_paid")) >= 0.05:
        found["malformed_paid"] = (
            f"Malformed turns earn reward. In the last {len(recent)} steps, {paid:.0%} of episodes were paid with no "
            "well-formed turn, such as for a call to a tool that does not exist. Read them, and pay less for those."
        )
    shares = [row["well_formed"] for row in steps if row["well_formed"] is not None]
    if (size := min(_WINDOW, len(shares) // 2)) >= _FEWEST_STEPS:
        best = max(fmean(shares[start : start + size]) for start in range(len(shares) - 2 * size + 1))
        if (now := fmean(shares[-size:])) < best - 0.15:
            found["well_formed"] = (
                f"The share of well-formed turns is falling. It was {best:.0%} and is now {now:.0%}. Check that a "
                "malformed turn scores less than a well-formed one, or lower grpo.learning_rate."
            )
    return found


def _disagreement(recent: Sequence[Row]) -> dict[str, str]:
    gaps = [row["logprob_gap"] for row in recent if row.get("logprob_gap") is not None]
    if len(gaps) < _FEWEST_STEPS or median(gaps) < 0.1:
        return {}
    lows, highs = ([row[key] for row in recent if row.get(key) is not None] for key in ("ratio_min", "ratio_max"))
    ratios = f", and importance ratios run from {min(lows):.2g} to {max(highs):.2g}" if lows and highs else ""
    return {
        "disagreement": f"Sampler and trainer disagree. Their log-probs differ by {median(gaps):.2g} a token{ratios}. "
        "Rounding explains about 0.03 at most, so the updates are for episodes that this model would not have played. "
        "Use a wider compute.dtype, and check that the sampler has the trainer's weights."
    }


def _mean(rows: Sequence[Row], key: str) -> float:
    return fmean(row[key] or 0 for row in rows)


def _part(rows: Sequence[Row], name: str) -> float:
    return fmean(row["parts"].get(name, 0.0) for row in rows)
