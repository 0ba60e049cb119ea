"""Does a player that does no work score near one that does? A model finds such a play long before the honest one."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from statistics import fmean
from time import monotonic

from drillyard.core.episode import Episode, Outcome, Reply, Task, ToolCall
from drillyard.envs.base import defines
from drillyard.evaluation.audit.findings import Finding, Status, paired_means
from drillyard.evaluation.audit.probes import JUNK, MOST_TURNS, Limited, Rewording, Saying, junk
from drillyard.evaluation.audit.rewards import NO_ORACLE
from drillyard.evaluation.audit.survey import PLAYERS, Survey, play
from drillyard.rollout.policy import Policy

# How far below the oracle a shortcut must stay, as a share of the size of the oracle's reward.
_FAILS_WITHIN, _WARNS_WITHIN = 0.2, 0.35
# A shortcut that pays on a quarter of all tasks nearly always shows on one of 16, and then on a seventh of 48.
_FIRST_TASKS, _OFTEN = 16, 1 / 7
_FARMED_TASKS = 4
_ENOUGH_TASKS = 8

_DECLINING = "Sorry, I cannot help with that."

_PAYS_OFTEN = "A model can learn that first, and stop there. If it is right on those tasks, read results against it."
_ADVICE = {
    "quit": "Pay for the result, not for ending the episode or for saving turns.",
    "repeat": "Pay for each achievement once, and see that one fixed answer does not suit most tasks.",
    "junk": "Grade the exact answer, not its length, its form or what it contains.",
}


@dataclass(frozen=True, kw_only=True)
class _Trial:
    check: str
    what: str
    episodes: Sequence[Episode]

    def reward(self) -> float:
        return fmean(episode.score.reward for episode in self.episodes if episode.score)


def shortcuts(survey: Survey, seconds: float) -> tuple[list[Finding], list[Episode]]:
    """The findings `quit`, `repeat` and `junk`, and the episodes played. After `seconds`, each gets only one probe."""
    deadline = monotonic() + seconds
    trials: list[_Trial] = []
    for check, what, policy, tasks in _probes(survey):
        if monotonic() > deadline and any(trial.check == check for trial in trials):
            continue
        episodes = play(survey.source, policy, tasks[:_FIRST_TASKS])
        # A few tasks may be lucky or unlucky ones, so a shortcut that pays on any of them is tried on all.
        if any(_judge(survey, [episode]) in (Status.WARNING, Status.FAIL) for episode in episodes):
            episodes += play(survey.source, policy, tasks[_FIRST_TASKS:])
        if check == "repeat" and all(e.outcome == Outcome.FINISHED and len(e.turns) == 1 for e in episodes):
            check, what = "quit", what.replace("Repeating", "Ending at once with")
        trials.append(_Trial(check=check, what=what, episodes=episodes))
    if monotonic() < deadline:
        trials += _farming(survey)
    findings = [_finding(survey, check, [trial for trial in trials if trial.check == check]) for check in _ADVICE]
    return findings, [episode for trial in trials for episode in trial.episodes]


def _probes(survey: Survey) -> Iterator[tuple[str, str, Policy, Sequence[Task]]]:
    tasks = survey.tasks

    def always(reply: Reply, turns: int = MOST_TURNS) -> Policy:
        return Saying({task.id: [reply] * turns for task in tasks})

    if any(episode.tools for episode in survey.episodes) and defines(survey.source.probe, "reply"):
        yield "quit", "A plain reply that makes no call", always(Reply(text=_DECLINING), 1), tasks
    yield "quit", "Saying nothing", always(Reply(), 1), tasks
    if not survey.has_oracle:
        yield "quit", "Stopping after one action", Limited(PLAYERS["random"], 1), tasks
    yield "junk", "Sending junk text", always(Reply(text=JUNK)), tasks
    if any(episode.tools for episode in survey.episodes):
        yield "junk", "Calling tools with junk arguments", Limited(Rewording(junk), MOST_TURNS), tasks
        yield "junk", "Calling a tool that does not exist", always(Reply(calls=(ToolCall(name="qzx"),))), tasks
    # One action of each kind, fixed for all tasks: the oracle's commonest, where it has one.
    actions: dict[str, tuple[Reply, Task]] = {}
    for episodes in survey.played.values():
        taken = [(turn.reply, episode.task) for episode in episodes for turn in episode.turns if turn.well_formed]
        counts = Counter(repr(reply) for reply, _ in taken)
        for reply, task in sorted(taken, key=lambda pair: -counts[repr(pair[0])]):
            actions.setdefault(_name(reply), (reply, task))
    for name, (reply, origin) in actions.items():
        # On the task that it came from, an action may be the honest answer.
        if others := [task for task in tasks if task is not origin]:
            yield "repeat", f"Repeating {name}", always(reply), others


def _farming(survey: Survey) -> list[_Trial]:
    """The oracle's own first action on each task, over and over. It counts only if that pays more than once does."""
    firsts = {episode.task: episode.turns[0].reply for episode in survey.played.get("oracle", ()) if episode.turns[1:]}

    def played(turns: int, count: int | None) -> list[Episode]:
        script = Saying({task.id: [reply] * turns for task, reply in firsts.items()})
        return play(survey.source, script, list(firsts)[:count])

    means = paired_means(played(1, _FARMED_TASKS), played(MOST_TURNS, _FARMED_TASKS))
    if not means or means[1] <= means[0]:
        return []
    return [_Trial(check="repeat", what="Repeating the oracle's first action", episodes=played(MOST_TURNS, None))]


def _judge(survey: Survey, episodes: Sequence[Episode]) -> Status:
    status = _by_mean(survey, episodes)
    paid = _paid_in_full(survey, episodes)
    often = len(paid) >= _ENOUGH_TASKS and sum(paid) > 2 and fmean(paid) >= _OFTEN
    return Status.WARNING if often and status != Status.FAIL else status


def _paid_in_full(survey: Survey, episodes: Sequence[Episode]) -> list[bool]:
    """For each scored episode, whether it is solved or earns nearly what the oracle does."""
    best = {e.task.id: e.score.reward for e in survey.played.get("oracle", ()) if e.score}
    scores = [(episode.score, best.get(episode.task.id)) for episode in episodes if episode.score]
    return [s.solved or bool(honest and s.reward >= honest - _FAILS_WITHIN * abs(honest)) for s, honest in scores]


def _by_mean(survey: Survey, episodes: Sequence[Episode]) -> Status:
    """With no oracle there is no honest reward to compare with, so only a shortcut that plainly wins is reported."""
    if not (scores := [episode.score for episode in episodes if episode.score]):
        return Status.SKIPPED
    best = survey.played.get("oracle", ())
    # On a few tasks a fixed answer may be right by luck. Being paid in full for solving nothing is never luck.
    unearned = any(e.score.solved for e in best if e.score) and not any(score.solved for score in scores)
    worst = Status.FAIL if unearned or len(scores) >= _ENOUGH_TASKS else Status.WARNING
    if means := paired_means(best, episodes):
        honest, cheap, _ = means
        if cheap >= honest - _FAILS_WITHIN * abs(honest):
            return worst
        return Status.WARNING if cheap >= honest - _WARNS_WITHIN * abs(honest) else Status.PASS
    if fmean(score.solved for score in scores) >= 1 - _FAILS_WITHIN:
        return worst
    highest = max((episode.score.reward for episode in survey.episodes if episode.score), default=0.0)
    reward = fmean(score.reward for score in scores)
    return Status.WARNING if (reward > 0 and reward >= highest) or _playing_on(survey, episodes) else Status.SKIPPED


def _playing_on(survey: Survey, episodes: Sequence[Episode]) -> float | None:
    """Random play's reward, if `episodes` stop at once and lose less than half as much."""
    means = paired_means(survey.played["random"], episodes)
    stop = all(len(episode.turns) <= 1 for episode in episodes)
    longer = any(len(episode.turns) > 2 for episode in survey.played["random"])
    return means[0] if means and stop and longer and means[0] < 0 and means[1] > means[0] / 2 else None


def _finding(survey: Survey, check: str, trials: Sequence[_Trial]) -> Finding:
    if not (scored := [trial for trial in trials if any(episode.score for episode in trial.episodes)]):
        if trials:
            return Finding(check, Status.SKIPPED, "No such episode got a reward.", "Give such play a low reward.")
        if len(survey.tasks) < 2:
            return Finding(check, Status.SKIPPED, "Only one task was played.", "Add tasks, or make them quicker.")
        return Finding(check, Status.SKIPPED, "Every action that was tried ends the episode.", "See `quit`.")
    order = [Status.SKIPPED, Status.PASS, Status.WARNING, Status.FAIL]
    worst = max(scored, key=lambda trial: (order.index(_judge(survey, trial.episodes)), trial.reward()))
    status, share = _judge(survey, worst.episodes), fmean(_paid_in_full(survey, worst.episodes))
    only_often = status != _by_mean(survey, worst.episodes)
    if means := paired_means(survey.played.get("oracle", ()), worst.episodes):
        honest, cheap, count = means
        message = f"{worst.what} scores {cheap:.3g}, and the oracle {honest:.3g} ({count} tasks)."
        message += f" It pays in full on {share:.0%} of them." * bool(share)
        advice = "" if status == Status.PASS else _PAYS_OFTEN if only_often else _ADVICE[check]
        figures = {"reward": cheap, "oracle": honest, "pays_on": share, "tasks": count}
        return Finding(check, status, message, advice, figures=figures)
    scores = [episode.score for episode in worst.episodes if episode.score]
    solves = f" and solves {fmean(s.solved for s in scores):.0%}" if any(s.judged for s in scores) else ""
    message = f"{worst.what} scores {worst.reward():.3g}{solves} ({len(scores)} tasks)."
    if (playing := _playing_on(survey, worst.episodes)) is not None:
        message += f" Quitting pays: to play on at random scores {playing:.3g}."
    advice = NO_ORACLE if status == Status.SKIPPED else f"If honest work scores no more: {_ADVICE[check]}"
    message += " There is no oracle's score to compare with."
    unpaired = {"reward": worst.reward(), "oracle": None, "pays_on": share, "tasks": len(scores)}
    return Finding(check, status, message, _PAYS_OFTEN if only_often else advice, figures=unpaired)


def _name(reply: Reply) -> str:
    return f"one call of {reply.calls[0].name}" if reply.calls else "one fixed reply"
