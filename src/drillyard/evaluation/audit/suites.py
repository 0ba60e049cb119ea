"""Which checks run for `drillyard check`, and which before `train`."""

from collections.abc import Iterator

from drillyard.core.episode import Episode
from drillyard.evaluation.audit.findings import Finding, Status
from drillyard.evaluation.audit.noise import noise
from drillyard.evaluation.audit.probes import Watching
from drillyard.evaluation.audit.repeatability import repeatable
from drillyard.evaluation.audit.rewards import oracle, rewards
from drillyard.evaluation.audit.shortcuts import shortcuts
from drillyard.evaluation.audit.survey import RESETS_TRIED, Survey, play, sample, survey
from drillyard.evaluation.audit.tasks import splits, starts, varied
from drillyard.interop.sources import Source

_TASKS, _SURVEY_SECONDS, _SHORTCUT_SECONDS = 48, 6.0, 6.0
_QUICK_TASKS = 24


def audit(source: Source) -> Iterator[Finding]:
    """Every check that needs no policy. A slow environment plays fewer tasks."""
    played = survey(source, _TASKS, _SURVEY_SECONDS)
    started = starts(source, played.episodes)
    same = [] if started.status == Status.FAIL else list(_sameness(played))
    one_task = any(finding.figures.get("one_task") for finding in same)
    yield from (splits(source, one_task=one_task, starts=bool(same)), started, *same)
    if same and _needs_models(source):
        why = "With a judge or a simulated user, `oracle`, `quit`, `repeat` and `junk` are not tried."
        yield from (rewards(played), Finding("oracle", Status.SKIPPED, why, "Compare players with `drillyard eval`."))
        yield from (noise(judge, played) for judge in source.make_env.judges)
    elif same:
        cheats, episodes = shortcuts(played, _SHORTCUT_SECONDS)
        yield from (rewards(played, episodes), oracle(played), *cheats)


def quick_audit(source: Source, seconds: float) -> tuple[list[Episode], Iterator[Finding]]:
    """`audit`'s episodes as far as they fit in `seconds`, and its findings, each made when it is asked for."""
    played = survey(source, _QUICK_TASKS, seconds, hurry=True)

    def findings() -> Iterator[Finding]:
        yield (paid := rewards(played))
        yield from _sameness(played)
        if source.built_in or _needs_models(source):  # The tests hold a built-in to the rest.
            return
        if played.hurried and len(played.tasks) < _QUICK_TASKS / 6:
            yield Finding("slow", Status.WARNING, "There was no time for all checks.", "Run `drillyard check`.")
            return
        cheats, episodes = shortcuts(played, seconds)
        yield from (oracle(played), *cheats, *([rewards(played, episodes)] if paid.status != Status.FAIL else []))

    return played.episodes, findings()


def first_opening(source: Source) -> list[Episode]:
    """Reset tasks until one starts, and play nothing."""
    episodes: list[Episode] = []
    for task in sample(source, RESETS_TRIED):
        episodes += play(source, Watching(), [task])
        if episodes[-1].opening:
            break
    return episodes


def _sameness(played: Survey) -> Iterator[Finding]:
    yield (same := repeatable(played))
    if same.status == Status.FAIL:
        yield Finding("varied", Status.SKIPPED, "Even one task's episodes differ.", "Mend `repeatable` first.")
    else:
        yield varied(played)


def _needs_models(source: Source) -> bool:
    return source.make_env.has_judges or source.make_env.user is not None
