"""Checks on the reward: that there is one, and that it prefers good play."""

import re
from collections import Counter
from collections.abc import Sequence

from drillyard.core.episode import Episode
from drillyard.evaluation.audit.findings import Finding, Status, paired_means
from drillyard.evaluation.audit.survey import Survey, sample

NO_ORACLE = "Give the environment an `oracle` method that solves the task."

# How `Session.score` reports a value that it cannot use. None is not among these: it means "no verdict".
_NOT_FINITE = re.compile(r" is (?!None,).*, not a finite number")

# With fewer tasks than this, luck can put random play level with the oracle.
_ENOUGH_TASKS = 4


def rewards(survey: Survey, others: Sequence[Episode] = ()) -> Finding:
    """`others` are the episodes of further probes."""
    episodes = [episode for episode in (*survey.episodes, *others) if episode.opening]
    lost = [episode for episode in episodes if not episode.score]
    figures = {"episodes": len(episodes), "errors": len(lost)}

    def found(status: Status, message: str, advice: str = "", fatal: bool = False) -> Finding:
        return Finding("rewards", status, message, advice, figures=figures, fatal=fatal)

    if not lost:
        return found(Status.PASS, f"All {len(episodes)} episodes got a finite reward.")
    if len(lost) == len(episodes):
        message = f"None of {len(episodes)} episodes got a reward, so nothing could be learned: {_cause(lost)}."
        # A grader of a data set's rows may rightly have no verdict on nonsense, which is all that it has been shown.
        rows = all(episode.task.data and not episode.tools for episode in episodes)
        none_whole = survey.cut and len(episodes) == 1
        if none_whole or (rows and not survey.has_oracle):
            why = "The environment was too slow to try in full" if none_whole else "Only nonsense was sent"
            advice = f"{why}. See that a model's play is scored: a run and `--policy` both count the excluded episodes."
            return found(Status.WARNING, message, advice)
        return found(Status.FAIL, message, "Make the environment give a number when an episode ends.", fatal=True)
    if broken := [episode for episode in lost if _NOT_FINITE.search(episode.error or "")]:
        message = f"In {len(broken)} of {len(episodes)} episodes, such as task {broken[0].task.id!r}, {_cause(broken)}."
        return found(Status.FAIL, message, "Return a finite number, or None where there is no verdict.")
    best = [episode for episode in survey.played.get("oracle", ()) if episode.opening]
    if (unscored := [episode for episode in best if not episode.score]) and len(unscored) * 4 > len(best):
        message = f"{len(unscored)} of the oracle's {len(best)} episodes got no reward: {_cause(unscored)}."
        return found(Status.FAIL, message, "Good play must be scored. Mend the oracle, the tool or the reward.")
    message = (
        f"{len(lost)} of {len(episodes)} episodes got no reward, such as task {lost[0].task.id!r}: {_cause(lost)}."
    )
    advice = (
        "They are excluded, so the model pays nothing for playing that way. "
        "Where it is the model's mistake, return an error as text and give a low reward."
    )
    return found(Status.WARNING, message, advice)


def oracle(survey: Survey) -> Finding:
    if not survey.has_oracle:
        return Finding("oracle", Status.SKIPPED, "There is no oracle to compare with random play.", NO_ORACLE)
    if not (means := paired_means(survey.played["oracle"], survey.played["random"])):
        message = "No task was scored for both the oracle and random play."
        return Finding("oracle", Status.SKIPPED, message, "Give both a reward, and check again.")
    best, chance, count = means
    scores = [episode.score for episode in survey.played["oracle"] if episode.score]
    solved = sum(score.solved for score in scores) / len(scores) if any(score.judged for score in scores) else None
    solves = "" if solved is None else f" and solves {solved:.0%}"
    figures = {"oracle": best, "random": chance, "oracle_solved": solved, "tasks": count}
    message = f"The oracle scores {best:.3g}{solves}; random play scores {chance:.3g} ({count} tasks)."
    if best <= chance:
        advice = "The reward must prefer good play. Look at its sign and its parts, and watch the oracle with `play`."
        status = Status.FAIL if count >= len(sample(survey.source, _ENOUGH_TASKS)) else Status.WARNING
        return Finding("oracle", status, message, advice, figures=figures)
    if (solved or 0) < 0.9:
        advice = "Set `self.solved` when a task is accomplished, and see that the oracle can finish within `max_turns`."
        return Finding("oracle", Status.WARNING, message, advice, figures=figures)
    return Finding("oracle", Status.PASS, message, figures=figures)


def _cause(episodes: Sequence[Episode]) -> str:
    return str(Counter(episode.error for episode in episodes).most_common(1)[0][0]).rstrip(".")
