"""Checks on a policy in the environment: would its first steps of GRPO have anything to learn from?"""

from collections.abc import Callable, Sequence

from drillyard.core.episode import Episode
from drillyard.core.seeds import derive
from drillyard.evaluation.audit.findings import Finding, Status
from drillyard.evaluation.audit.survey import sample
from drillyard.interop.sources import Source
from drillyard.rollout.loop import Rollout
from drillyard.runs.records import episode_metrics

GROUPS = 6


def policy_findings(
    source: Source, rollout: Rollout, size: int, on_episode: Callable[[Episode], None]
) -> list[Finding]:
    """Play `GROUPS` groups of `size`. A weak policy is a warning: only one that cannot play at all is a failure."""
    tasks = (sample(source, GROUPS) * GROUPS)[:GROUPS]
    plays = [(task, derive("audit", slot, member)) for slot, task in enumerate(tasks) for member in range(size)]
    episodes = rollout.episodes(plays, on_episode, size)
    found = episode_metrics(episodes)
    played = {key: found[key] for key in ("episodes", "errors", "reward", "solved")}
    if found["reward"] is None:
        message = f"None of the policy's {len(episodes)} episodes was scored: {found['commonest_error']}"
        return [Finding("policy", Status.FAIL, message, "Mend that, and check again.", figures=played)]
    solves = "" if found["solved"] is None else f" and solves {found['solved']:.0%}"
    message = f"The policy scores {found['reward']:.3g}{solves} in {len(episodes)} episodes."
    if found["errors"]:
        message += f" {found['errors']} were excluded: {found['commonest_error']}"
    scored = [episode for episode in episodes if episode.score]
    return [
        _warn_if(found["errors"] > 0, "policy", message, "Excluded episodes teach nothing. Mend the cause.", played),
        _well_formed(found["well_formed"] or 0.0),
        _length(
            scored, rollout.max_turns or source.probe.max_turns, getattr(rollout.policy, "max_episode_tokens", None)
        ),
        _flat([episodes[start : start + size] for start in range(0, len(episodes), size)]),
    ]


def _well_formed(share: float) -> Finding:
    advice = "Set warmup.steps so that the model first learns the form of a call, or start from a stronger model."
    return _warn_if(share < 0.7, "well_formed", f"{share:.0%} of turns are well-formed.", advice, {"share": share})


def _length(episodes: Sequence[Episode], max_turns: int, max_tokens: int | None) -> Finding:
    found = {key: episode_metrics(episodes)[key] for key in ("turns", "out_of_turns", "out_of_tokens")}
    found |= {"longest_turns": max(len(episode.turns) for episode in episodes), "max_turns": max_turns}
    message = f"Episodes take {found['turns']:.1f} turns, and at most {found['longest_turns']} of {max_turns}."
    if max_tokens:
        longest = max(sum(len(t.context_tokens) + len(t.sampled_tokens) for t in e.turns) for e in episodes)
        found |= {"longest_tokens": longest, "max_episode_tokens": max_tokens}
        message += f" The longest has {longest} of {max_tokens} tokens."
    message += f" {found['out_of_turns']:.0%} run out of turns, and {found['out_of_tokens']:.0%} out of tokens."
    limit = "grpo.max_turn_tokens or grpo.max_episode_tokens" if found["out_of_tokens"] >= 0.25 else "grpo.max_turns"
    advice = f"Raise {limit}, or warm up so that the model finishes sooner."
    return _warn_if(found["out_of_tokens"] >= 0.25 or found["out_of_turns"] >= 0.5, "length", message, advice, found)


def _flat(groups: Sequence[Sequence[Episode]]) -> Finding:
    scores = [[episode.score for episode in group if episode.score] for group in groups]
    flat = [group for group in scores if len({score.reward for score in group}) < 2]
    mastered = sum(bool(group) and all(score.solved for score in group) for group in flat)
    message = (
        f"{len(flat)} of {len(groups)} groups of {len(groups[0])} are flat, and give no gradient; "
        f"{mastered} of those are solved every time."
    )
    advice = (
        "Use harder tasks." if mastered * 2 > len(flat) else "Warm up, use easier tasks, or reward partial progress."
    )
    share = len(flat) / len(groups)
    return _warn_if(share > 0.5, "flat_groups", message, advice, {"share": share, "all_solved": mastered / len(groups)})


def _warn_if(bad: bool, check: str, message: str, advice: str, found: dict[str, object]) -> Finding:
    return Finding(check, Status.WARNING if bad else Status.PASS, message, advice if bad else "", figures=found)
