"""Checks on the tasks: that they start, that they differ, and that the held-out ones are held out."""

from collections.abc import Sequence
from itertools import pairwise
from time import monotonic

from drillyard.core.episode import Episode
from drillyard.envs.base import defines
from drillyard.evaluation.audit.findings import Finding, Status
from drillyard.evaluation.audit.probes import Saying, replies_of
from drillyard.evaluation.audit.repeatability import difference
from drillyard.evaluation.audit.survey import Survey, play, sample
from drillyard.evaluation.fingerprints import Fingerprints
from drillyard.evaluation.held_out_tasks import HeldOutTasks
from drillyard.evaluation.plays import choose_plays
from drillyard.interop.sources import Source, leaked_tasks

# With fewer tasks than this, a small environment may show the same problem every time by chance.
_ENOUGH_TASKS = 8

# Of each split, to see whether they play alike.
_FEWEST_COMPARED, _MOST_COMPARED, _SPLITS_SECONDS = 24, 200, 4.0
_BY_CHANCE = 0.01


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


def splits(source: Source, *, one_task: bool = False, starts: bool = True) -> Finding:
    """First every task by its id and data, then as many as there is time for by how they play, if any `starts`."""
    train, held_out = source.listed("train"), source.tasks("eval")
    if not train:
        return Finding("splits", Status.SKIPPED, "There are no training tasks.", "Give some, to compare them.")
    if leaks := list(leaked_tasks(train, held_out, by_prompt=source.only_prompts)):
        task, repeat = leaks[0]
        alias = "" if task.id == repeat.id else f", as {repeat.id!r}"
        message = f"Held-out task {task.id!r} also appears in training{alias}."
        advice = f"Remove the repeats from one split. `train` leaves out those {len(leaks)} of its {len(train)} tasks."
        return Finding("splits", Status.FAIL, message, advice, figures={"repeats": len(leaks), "tasks": len(train)})
    if one_task:
        message = "There seems to be one task, whatever the seed, so nothing is held out."
        return Finding("splits", Status.WARNING, message, "A result then says how well that one task was learned.")
    message = f"None of the {len(held_out)} held-out tasks is listed among the {len(train)} for training"
    if source.built_in or not starts:
        return Finding("splits", Status.PASS, f"{message}.")
    prints, started = Fingerprints(source), monotonic()
    found = _repeats(prints, _FEWEST_COMPARED)
    if (affordable := int(_FEWEST_COMPARED * _SPLITS_SECONDS / (monotonic() - started + 1e-3))) > _FEWEST_COMPARED:
        found = _repeats(prints, min(affordable, _MOST_COMPARED))
    repeats, tried, compared = found
    figures = {"repeats": repeats, "tasks": tried, "held_out": compared}
    if not repeats:
        message += f", and of {tried} training tasks that were tried, none plays like one of {compared} held-out ones."
        return Finding("splits", Status.PASS, message, figures=figures)
    message = f"{repeats} of {tried} training tasks that were tried play just like one of {compared} held-out ones."
    if repeats <= _BY_CHANCE * tried:
        return Finding("splits", Status.PASS, f"{message} `train` keeps such tasks out of training.", figures=figures)
    advice = (
        "`train` keeps those that it evaluates out of training, or if too few tasks differ, calls nothing held out. "
        "Draw the two splits from different problems, by `task.split`."
    )
    return Finding("splits", Status.WARNING, message, advice, figures=figures)


def _repeats(prints: Fingerprints, count: int) -> tuple[int, int, int]:
    """Up to `count` of each split are compared. The numbers of repeats, of training tasks and of held-out tasks."""
    tried = sample(prints.source, count)
    held_out = list({task.id: task for task, _ in choose_plays(prints.source.tasks("eval"), count, 0)}.values())
    return sum(map(bool, HeldOutTasks(prints, held_out, tried).repeated_by(prints, tried))), len(tried), len(held_out)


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
