"""Checks on the tasks: that they start, that they differ, and that the held-out ones are held out."""

from collections.abc import Sequence
from itertools import pairwise

from drillyard.core.episode import Episode
from drillyard.envs.base import defines
from drillyard.evaluation.audit.findings import Finding, Status
from drillyard.evaluation.audit.probes import Saying, replies_of
from drillyard.evaluation.audit.repeatability import difference
from drillyard.evaluation.audit.survey import Survey, play
from drillyard.interop.sources import Source, leaked_task

# With fewer tasks than this, a small environment may show the same problem every time by chance.
_ENOUGH_TASKS = 8


def starts(source: Source, episodes: Sequence[Episode]) -> Finding:
    """One bad task is an excluded episode; all bad is a bad environment."""
    started = [episode for episode in episodes if episode.opening]
    failed = {episode.task.id: episode.error for episode in episodes if not episode.opening}
    takes_replies = source.make_env.user or defines(source.probe, "reply")
    if started and not any(episode.tools for episode in started) and not takes_replies:
        message = f"Environment {source.name} gives the model nothing to do."
        return Finding("starts", Status.FAIL, message, "Add a @tool, or a `reply` method.", fatal=True)
    tried = len({episode.task.id for episode in episodes})
    if not failed:
        return Finding("starts", Status.PASS, f"All {tried} tasks that were tried start.")
    task, error = next(iter(failed.items()))
    message = f"Environment {source.name} cannot start task {task!r}. {str(error).rstrip('.')}."
    if not started:
        return Finding("starts", Status.FAIL, message, "No task that was tried starts: mend `reset`.", fatal=True)
    advice = f"That happened to {len(failed)} of {tried} tasks, whose episodes are excluded. Mend or drop them."
    return Finding("starts", Status.WARNING, message, advice)


def splits(trained: Source, evaluated: Source, *, one_task: bool = False) -> Finding:
    train, held_out = trained.tasks("train"), evaluated.tasks("eval")
    if leak := leaked_task(train, held_out, by_prompt=evaluated.only_prompts):
        alias = "" if leak[0].id == leak[1].id else f", as {leak[1].id!r}"
        message = f"Held-out task {leak[0].id!r} also appears in training{alias}, so evaluation would prove nothing."
        return Finding("splits", Status.FAIL, message, "Remove it from one split.", fatal=True)
    if one_task:
        message = "There seems to be one task, whatever the seed, so nothing is held out."
        return Finding("splits", Status.WARNING, message, "A result then says how well that one task was learned.")
    message = f"None of the {len(held_out)} held-out tasks is among the {len(train)} for training."
    return Finding("splits", Status.PASS, message)


def varied(survey: Survey) -> Finding:
    """Tasks may all open alike, as Wordle's do. Then the same actions must lead somewhere else."""
    whole = [episode for episode in survey.episodes if episode.opening]
    tasks = list({episode.task.id: episode.task for episode in whole}.values())
    if len(tasks) < 2:
        advice = "Give the environment more tasks; or, if it is slow, compare two with `drillyard play`."
        return Finding("varied", Status.SKIPPED, "Only one task was played.", advice)
    if any(episode.opening != whole[0].opening for episode in whole):
        return Finding("varied", Status.PASS, "Different tasks open differently.")
    for episodes in survey.played.values():
        # Each task gets the actions that the one before it got.
        pairs = [(episode, other.task) for episode, other in pairwise(episodes)]
        script = Saying({task.id: replies_of(episode) for episode, task in pairs})
        moved = play(survey.source, script, [task for _, task in pairs])
        if any(difference(episode, other) for (episode, _), other in zip(pairs, moved, strict=True)):
            return Finding("varied", Status.PASS, "Tasks open alike, but the same actions get different results.")
    message = f"{len(tasks)} different tasks gave the same opening, results and reward for the same actions."
    message += " There seems to be only one task."
    advice = "Build the problem from `task.seed` or `task.data` in `reset`."
    if not survey.has_oracle:
        advice += " If only good play tells tasks apart, add an `oracle` so that this can be seen."
    sure = survey.has_oracle and len(tasks) >= _ENOUGH_TASKS
    return Finding("varied", Status.FAIL if sure else Status.WARNING, message, advice, figures={"one_task": True})
