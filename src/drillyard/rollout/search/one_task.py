"""Searching one task, by turns in two ways.

Exploring goes back to a result that was new, and makes one random call from there, as Go-Explore does.
Improving changes the best episode so far: it draws an argument again, or adds or drops a call.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from random import Random

from drillyard.core.episode import Episode, Outcome, Task
from drillyard.rollout.search.arguments import options_in
from drillyard.rollout.search.computed import Computed
from drillyard.rollout.search.places import REPLY, Shown
from drillyard.rollout.search.plans import DRAW, Plan, Step, fields_of, joined, parameters_of, steps_of
from drillyard.rollout.search.states import State, handed_on, way_back, with_like_arguments
from drillyard.rollout.search.text import words_in
from drillyard.rollout.search.trials import Trials, is_sound, merit

_ROUND = 8  # Episodes that are played at once.
_MOST_EPISODES = 6000
# A tool's first few new results count as progress, and are compared with those of this many other tasks.
_NOTABLE, _COMPARED = 4, 3


class TaskSearch:
    """`others` are tasks like this one."""

    def __init__(self, trials: Trials, task: Task, others: Sequence[Task], rng: Random) -> None:
        self.best: Episode | None = None
        self.states: dict[tuple[str | None, frozenset[str]], State] = {(None, frozenset()): State(steps=[])}
        self._trials, self._task, self._others, self._rng = trials, task, others[:_COMPARED], rng
        self._rewards: set[float] = set()
        self._followed: set[str] = set()
        self._computed = Computed()
        self._played = self._last_progress = 0

    def solve(self, known: Sequence[Plan], patience: int) -> None:
        """Go on until a success, or `patience` episodes without progress. What worked elsewhere is tried first."""
        self._try(known)
        self._try([self._redrawn(plan) for plan in known[:1] for _ in range(_ROUND) if not self.solved])
        while not self.solved and self._is_worthwhile(patience):
            paid = len(self._rewards) > 1  # Until rewards differ, the best episode is no better than any.
            elsewhere = [self._redrawn(self._rng.choice(known)) for _ in range(_ROUND // 4) if known]
            changed = [self._changed() for _ in range(_ROUND // 2) if paid]
            onward = [self._onward() for _ in range(_ROUND - len(elsewhere + changed))]
            self._try([*elsewhere, *changed, *onward, *self._followed_up(), *self._computed.draw(2, self._rng)])

    def improve(self, patience: int) -> None:
        """A success may yet be paid better, and there may be more to look up."""
        self._last_progress = self._played
        if self.best:  # One more call may be what ends the episode.
            self._try([[*steps_of(self.best), Step(tool["function"]["name"])] for tool in self.best.tools[:64]])
        while self._is_worthwhile(patience):
            self._try([make() for make in (self._changed, self._onward) for _ in range(_ROUND // 2)])

    def shorten(self) -> None:
        """Drop each call and optional argument that the best episode does as well without."""
        while best := self.best:
            shorter = self._trials.play([(self._task, plan) for plan in _shorter(best)])
            kept = (e for e in shorter if is_sound(e) and merit(e) >= merit(best) and _size(e) < _size(best))
            if (found := next(kept, None)) is None:
                return
            self.best = found

    def arguments_matter(self) -> bool:
        """Whether the best episode is paid for what it says, and not merely for calling those tools."""
        if (best := self.best) is None or not any(step.arguments for step in steps_of(best)):
            return best is not None
        blind = self._trials.play([(self._task, [Step(step.tool) for step in steps_of(best)])] * 2 * _ROUND)
        return any(merit(episode)[:2] < merit(best)[:2] for episode in blind if is_sound(episode))

    @property
    def solved(self) -> bool:
        return self.best is not None and self._trials.succeeded(self.best)

    def _is_worthwhile(self, patience: int) -> bool:
        return self._played - self._last_progress < patience and self._played < _MOST_EPISODES

    def _try(self, plans: Sequence[Plan]) -> None:
        self._played += len(plans)
        for episode in self._trials.play([(self._task, plan) for plan in plans]) if plans else ():
            self._note_results(episode)
            if is_sound(episode):
                self._rewards.add(merit(episode)[1])
                if self.best is None or merit(episode)[:2] > merit(self.best)[:2]:
                    self._last_progress = self._played
                if self.best is None or merit(episode) >= merit(self.best):  # An equal one may lead further.
                    self.best = episode

    def _note_results(self, episode: Episode) -> None:
        steps = steps_of(episode)
        for number, (step, turn) in enumerate(zip(steps, episode.turns, strict=False), 1):
            ended = episode.outcome == Outcome.FINISHED and number == len(episode.turns)
            if ended or not turn.well_formed or not episode.score:
                return
            words = self._trials.news(episode, number - 1)
            if (state := self.states.get((step.tool, words))) is None:
                state = self.states[step.tool, words] = State(steps=steps[:number], words=words)
                if sum(tool == step.tool for tool, _ in self.states) <= _NOTABLE:
                    self._last_progress = self._played
                    self._compare(state, self._trimmed(state, replace(episode, turns=episode.turns[:number])))
            elif number < len(state.steps):
                state.steps = steps[:number]
                if state.look_up:
                    state.look_up = self._trials.generalised(replace(episode, turns=episode.turns[:number]))
            self._computed.note(episode, number - 1, words)
            state.calls.add(repr(step.arguments))
            if _only_options(step, episode) or not words_in(turn.results) <= words:
                path = state.paths.setdefault(repr(step.arguments), steps[:number])
                state.paths[repr(step.arguments)] = min(path, steps[:number], key=len)

    def _trimmed(self, state: State, episode: Episode) -> Episode:
        """Drop from the path to a state each step that it does not need. `episode` takes that path."""
        for at in reversed(range(len(state.steps) - 1)):
            fewer = [*state.steps[:at], *state.steps[at + 1 :]]
            (played,) = self._trials.play([(self._task, fewer)])
            if steps_of(played) == fewer and self._trials.news(played, len(fewer) - 1) == state.words:
                state.steps, episode = fewer, replace(played, turns=played.turns[: len(fewer)])
        return episode

    def _compare(self, state: State, episode: Episode) -> None:
        """Take the same steps in other tasks, to learn which of the result's words are always there."""
        plan, tool, last = self._trials.generalised(episode), state.steps[-1].tool or "", len(state.steps) - 1
        played = self._trials.play([(task, plan) for task in self._others])
        if results := [self._trials.news(other, last) for other in played if len(steps_of(other)) > last]:
            always = state.words.intersection(*results)
            self._trials.usual[tool] = self._trials.usual.get(tool, frozenset()) | always
            state.look_up = plan if always != state.words and len(results) == len(played) else None

    def _onward(self) -> Plan:
        """Sometimes from two results at once, for a call that needs both."""
        steps = way_back(self.states, self._rng)
        return [*(joined(way_back(self.states, self._rng), steps) if self._rng.random() < 0.3 else steps), Step()]

    def _changed(self) -> Plan:
        if self.best is None or not (steps := steps_of(self.best)):
            return self._onward()
        at, choice = self._rng.randrange(len(steps)), self._rng.random()
        if choice < 0.4:
            return self._redrawn(steps)
        if choice < 0.5:
            return self._redrawn(joined(way_back(self.states, self._rng), steps))
        if choice < 0.6:
            return [*steps[:at], *steps[at + 1 :]]
        if choice < 0.7:
            return [*steps[:at], Step(), *steps[at + 1 :]]
        last = len(steps) - (len(self.best.turns) == len(steps) and self.best.outcome == Outcome.FINISHED)
        at = last if choice < 0.9 else at
        return [*steps[:at], Step(), *steps[at:]]

    def _followed_up(self) -> list[Plan]:
        """A call that few arguments suit is tried with others, and what it took is handed on. Each plan only once."""
        choosy = [state for state in self.states.values() if state.is_choosy]
        if (best := self.best) is None or not choosy:
            return []
        start = steps_of(best) if len(self._rewards) > 1 and best.outcome != Outcome.FINISHED else []
        shown = "\n".join(text for _, text in Shown.before(best, len(best.turns), frozenset()).messages)
        plans = {
            repr(plan): plan
            for state in choosy
            for plan in (*with_like_arguments(state, shown), *handed_on(state, start, best.tools))
        }
        fresh = [key for key in plans if key not in self._followed][:_ROUND]
        self._followed.update(fresh)
        *before, last = self._rng.choice(choosy).steps
        return [*(plans[key] for key in fresh), [*before, Step(last.tool)]]

    def _redrawn(self, plan: Plan) -> Plan:
        """With one argument, or all of one call's, left to be drawn."""
        arguments = [(at, name) for at, step in enumerate(plan) for name in step.arguments]
        if not arguments:
            return [*plan, Step()]
        at, name = self._rng.choice(arguments)
        step = Step(plan[at].tool, plan[at].arguments | {name: DRAW} if self._rng.random() < 0.7 else DRAW)
        return [*plan[:at], step, *plan[at + 1 :]]


def _shorter(episode: Episode) -> Iterator[Plan]:
    steps = steps_of(episode)
    for at, step in enumerate(steps):
        if len(steps) > 1:
            yield [*steps[:at], *steps[at + 1 :]]
        for name in step.arguments if step.tool != REPLY else ():
            if name not in parameters_of(step, episode).get("required", ()):
                fewer = {key: value for key, value in step.arguments.items() if key != name}
                yield [*steps[:at], Step(step.tool, fewer), *steps[at + 1 :]]


def _only_options(step: Step, episode: Episode) -> bool:
    """Whether it has arguments, and each is one of a few that the schema lists."""
    return bool(step.arguments) and all(map(options_in, fields_of(step, episode).values()))


def _size(episode: Episode) -> int:
    return sum(1 + len(step.arguments) for step in steps_of(episode))
