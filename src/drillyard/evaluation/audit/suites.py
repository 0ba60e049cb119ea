"""Which checks run for `drillyard check`, and which before `train`."""

from collections.abc import Iterator

from drillyard.core.episode import Episode
from drillyard.evaluation.audit.findings import Finding, Status
from drillyard.evaluation.audit.probes import Watching
from drillyard.evaluation.audit.repeatability import repeatable
from drillyard.evaluation.audit.rewards import oracle, rewards
from drillyard.evaluation.audit.shortcuts import shortcuts
from drillyard.evaluation.audit.survey import RESETS_TRIED, Survey, play, sample, survey
from drillyard.evaluation.audit.tasks import splits, starts, varied
from drillyard.interop.sources import Source

_TASKS, _SURVEY_SECONDS, _SHORTCUT_SECONDS = 24, 6.0, 6.0
_QUICK_TASKS = 12


def audit(source: Source) -> Iterator[Finding]:
    """Every check that needs no policy. A slow environment plays fewer tasks."""
    yield splits(source, source)
    played = survey(source, _TASKS, _SURVEY_SECONDS)
    yield (started := starts(source, played.episodes))
    if started.status == Status.FAIL:
        return
    yield from _sameness(played)
    cheats, episodes = shortcuts(played, _SHORTCUT_SECONDS)
    yield from (rewards(played, episodes), oracle(played), *cheats)


def quick_audit(source: Source, seconds: float) -> tuple[list[Episode], Iterator[Finding]]:
    """The episodes played in about `seconds`, and findings that cost as much again, each made when it is asked for."""
    played = survey(source, _QUICK_TASKS, seconds, hurry=True)

    def findings() -> Iterator[Finding]:
        yield rewards(played)
        yield from _sameness(played)
        if not played.hurried:
            yield oracle(played)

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
