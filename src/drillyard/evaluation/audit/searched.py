"""Search's best episode, for a person to read: search finds what a reward pays for, whether or not that was meant."""

import json
from time import monotonic

from drillyard.core.episode import Episode, text_of
from drillyard.evaluation.audit.findings import Finding, Status
from drillyard.evaluation.audit.survey import sample
from drillyard.interop.sources import Source
from drillyard.rollout.search.teacher import search
from drillyard.rollout.search.trials import OutOfEpisodes

_TASKS, _EPISODES, _REMOTE_EPISODES, _SECONDS = 16, 2000, 200, 6.0


def searched(source: Source) -> Finding:
    """A short search, which a slow environment cuts shorter."""
    deadline = monotonic() + _SECONDS

    def watch(_: Episode) -> None:
        if monotonic() > deadline:
            raise OutOfEpisodes

    budget = _REMOTE_EPISODES if source.is_costly else _EPISODES
    found = search(source.make_env, sample(source, _TASKS), budget=budget, seed=0, on_episode=watch)
    # A demonstration has its look-ups, so it stands in for a lucky guess that was paid no better.
    scored = [
        (episode, episode.score) for episode in (*found.demonstrations[:1], found.best) if episode and episode.score
    ]
    if not scored:
        return Finding(
            "search", Status.SKIPPED, f"Search has no episode to show: {found.why_none}.", "Use `drillyard play`."
        )
    best, score = max(scored, key=lambda pair: (pair[1].solved, pair[1].reward))
    verdict = ("solved, " if score.solved else "not solved, ") * score.judged + f"reward {score.reward:.3g}"
    lines = [
        f"The best of {found.episodes:,} episodes played with no model ({verdict}). Is it what you mean to pay for?"
    ]
    lines.append(_line(text_of(best.opening[-1])))
    for turn in best.turns:
        calls = (f"{call.name} {json.dumps(call.arguments, ensure_ascii=False)}" for call in turn.reply.calls)
        lines += [_line(f"> {' '.join(calls) or turn.reply.text}"), *(_line(text_of(m)) for m in turn.results)]
    figures = {"episodes": found.episodes, "reward": score.reward, "solved": score.solved, "task": best.task.id}
    return Finding("search", Status.PASS, "\n".join(lines), figures=figures)


def _line(text: str) -> str:
    text = " ".join(text.split())
    return f"{'':22}{text[:157] + '...' if len(text) > 160 else text}"
