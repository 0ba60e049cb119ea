"""How far a judge agrees with itself. Noise is measured, and is never a reason to refuse it."""

import asyncio
from collections import defaultdict
from statistics import fmean, pstdev

from drillyard.core.background import wait_for
from drillyard.core.episode import Episode
from drillyard.envs.configured import Judge
from drillyard.evaluation.audit.findings import Finding, Status
from drillyard.evaluation.audit.survey import Survey

_TASKS, _ASKINGS = 4, 3


def noise(judge: Judge, survey: Survey) -> Finding:
    """The players' episodes of a task stand for a group."""
    groups: dict[str, list[Episode]] = defaultdict(list)
    for episode in survey.episodes:
        if episode.score:
            groups[episode.task.id].append(episode)
    chosen = list(groups.values())[:_TASKS]

    async def ask() -> list[list[Episode]]:
        return await asyncio.gather(*(judge.grade(group, salt) for salt in range(_ASKINGS) for group in chosen))

    before, after = [e for group in chosen for e in group], [e for group in wait_for(ask()) for e in group]
    lost = [episode.error for episode in after if not episode.score]
    verdicts = [
        found
        for place, plain in enumerate(before)
        if (
            found := [
                e.score.reward - plain.score.reward for e in after[place :: len(before)] if e.score and plain.score
            ]
        )
    ]
    if not verdicts:
        return Finding(
            "judge", Status.FAIL, f"No verdict came: {lost[0] if lost else 'nothing was played'}.", "Mend that."
        )
    wobble, spread = fmean(map(pstdev, verdicts)), pstdev(map(fmean, verdicts))
    figures = {"noise": wobble, "spread": spread, "verdicts": len(after), "errors": len(lost)}
    message = f"The verdicts of {judge.name} vary by {wobble:.2g} on one episode, and {spread:.2g} between episodes."
    if lost:
        message += f" {len(lost)} of {len(after)} verdicts failed: {lost[0]}."
    if lost or wobble > spread:
        advice = "Sharpen the rubric, lower the temperature, or use a stronger judge."
        return Finding("judge", Status.WARNING, message, advice, figures=figures)
    return Finding("judge", Status.PASS, message, figures=figures)
