"""Held out means never trained on: every task, demonstration and pair of a run passes through here first."""

from collections.abc import Callable, Collection, Iterable, Sequence
from random import Random
from typing import TypeVar

from drillyard.core.episode import Message, MixedTask, Task
from drillyard.core.errors import InputError, RunError
from drillyard.core.seeds import derive
from drillyard.evaluation.audit.survey import sample
from drillyard.evaluation.fingerprints import Fingerprints
from drillyard.evaluation.held_out_tasks import HeldOutTasks
from drillyard.evaluation.plays import choose_plays
from drillyard.interop.sources import Source, leaked_tasks
from drillyard.pipeline.recipe import Recipe

T = TypeVar("T")

# The training tasks that are opened beforehand, to see whether there are enough to keep the held-out ones out.
_SAMPLED = 32
_MOST_REDRAWS = 100


class HoldOut:
    """`source` has the held-out tasks. `notes` say what was left out. Unless `holds`, no result is called held out.

    What can be seen without a reset is left out at once. Any other training task is looked at when it is drawn.
    """

    def __init__(self, recipe: Recipe, source: Source, notes: list[str]) -> None:
        self.holds = True
        self.notes = notes
        self._replaced = 0
        self._recipe = recipe
        self._members = source.members()
        self._prints: dict[Source, Fingerprints] = {}
        self._held: dict[str, HeldOutTasks] = {}
        self._screened: set[Source] = set()

    def unseen_by(self, trained: Collection[str]) -> dict[str, list[str]]:
        """For each environment with evaluated tasks that an earlier run `trained` on, the ids to hold out instead."""
        kept = {}
        for name, member in self._members.items() if trained else ():
            own, evaluated = self._held_out(member), self._evaluated(member)
            candidates = [*self._held_out(member, times=4), *self._spare_rows(name)]
            held = HeldOutTasks(self._fingerprints(member), candidates, self._sample(member))
            seen = held.trained_on(trained, [*member.listed("train"), *member.tasks("eval")])
            if any(task.id in seen for task in evaluated):
                kept[name] = [task.id for task in candidates if task.id not in seen][: len(own)]
                self.notes.append(
                    f"{member.name}: {self._recipe.model} was trained on {sum(task.id in seen for task in own)} of "
                    f"{len(own)} held-out tasks" + (", which are left out of evaluation." if kept[name] else ".")
                )
        return kept

    def _spare_rows(self, name: str) -> Sequence[Task]:
        """Where the held-out rows are a share of `train_dataset`, any of its other rows can take their place."""
        member, recipe = self._members[name], self._recipe.members().get(name, self._recipe)
        return sample(member, len(member.tasks("train"))) if member.only_prompts and recipe.eval_dataset is None else ()

    def give_up(self, why: str) -> None:
        self.holds = False
        self.notes.append(f"{why}, so nothing is held out: results say how well the training tasks were learned.")

    def keep_out_of(self, name: str, trained: Source) -> None:
        """`trained` is the environment of that name, or a phase's version of it."""
        own, tasks = self._members[name], trained.tasks("train")
        leaks = list(leaked_tasks(tasks, own.tasks("eval"), by_prompt=own.only_prompts))
        left_out = {task.id for _, task in leaks}
        if trained.only_prompts:
            left_out |= {task.id for task, repeats in zip(tasks, self._repeat(trained, tasks), strict=True) if repeats}
        if len(left_out) == len(tasks):
            if leaks and "splits" not in self._recipe.waive:
                raise InputError(
                    f"Held-out task {leaks[0][0].id!r} also appears in training, as {leaks[0][1].id!r}, and no "
                    "training task is left without those that do. Give the two splits different tasks."
                )
            self.give_up(f"Every training task of {trained.name} repeats a held-out one")
            return
        if left_out:
            trained.leave_out_of_training(left_out)
            self.notes.append(f"{trained.name}: {_count(len(left_out), len(tasks), 'training tasks')}")
        # A built-in environment splits its own tasks by content.
        if not (trained.only_prompts or (trained.built_in and trained is own and len(self._members) == 1)):
            self._screen_if_enough(trained)

    def keep_out_of_data(self, key: str, items: Sequence[T], messages: Callable[[T], Sequence[Message]]) -> list[T]:
        """`items` less those whose `messages` hold a held-out task."""
        conversations, shown = list(map(messages, items)), set[int]()
        for name, member in self._members.items() if items and (self.holds or len(self._members) > 1) else ():
            shown |= self._tasks_of(name).shown_in(conversations, {task.id for task in self._evaluated(member)})
        return without(key, items, shown, self.notes)

    def screened(self, source: Source, tasks: Sequence[Task], seed: int) -> list[Task]:
        """The tasks drawn from `source`, with others in place of any that repeat a held-out task."""
        chosen, places, rng = list(tasks), list(range(len(tasks))), Random(derive(seed, "in place of held-out"))
        for _ in range(_MOST_REDRAWS):
            repeating = self._repeating(source, (chosen[place] for place in places))
            if not (places := [place for place in places if chosen[place].id in repeating]):
                return chosen
            self._replaced += len(places)
            for place in places:
                chosen[place] = rng.choice(source.tasks("train"))
        raise RunError(f"Nearly every training task of {source.name} repeats a held-out one. Lower eval.episodes.")

    def take_metrics(self) -> dict[str, int]:
        """How many tasks `screened` has replaced since this was last called, if any."""
        count, self._replaced = self._replaced, 0
        return {"repeated_held_out": count} if count else {}

    def _screen_if_enough(self, trained: Source) -> None:
        tried = sample(trained, _SAMPLED)
        repeats = sum(self._repeat(trained, tried))
        if repeats * 2 <= len(tried):
            self._screened.add(trained)
            return
        does = "play" if self._fingerprints(trained).may_play else "open"
        found = f"{trained.name}: {repeats} of {len(tried)} training tasks that were tried {does} like a held-out one"
        self.give_up(f"{found}. Too few differ")

    def _repeating(self, source: Source, tasks: Iterable[Task]) -> set[str]:
        drawn, found = [(t.id, t.env, t.own) if isinstance(t, MixedTask) else (t.id, "", t) for t in tasks], set()
        for name, member in source.members().items():
            if member in self._screened and (own := {key: task for key, env, task in drawn if env == name}):
                found |= {
                    key for key, repeats in zip(own, self._repeat(member, [*own.values()]), strict=True) if repeats
                }
        return found

    def _repeat(self, source: Source, tasks: Sequence[Task]) -> list[bool]:
        """Whether each repeats a held-out task of any of the run's environments."""
        found = (self._tasks_of(name).repeated_by(self._fingerprints(source), tasks) for name in self._members)
        return list(map(any, zip(*found, strict=True)))

    def _tasks_of(self, name: str) -> HeldOutTasks:
        if name not in self._held:
            member = self._members[name]
            self._held[name] = HeldOutTasks(self._fingerprints(member), self._held_out(member), self._sample(member))
        return self._held[name]

    def _held_out(self, member: Source, times: int = 1) -> Sequence[Task]:
        return member.tasks("eval") if opens_quickly(member) else self._evaluated(member, times)

    def _evaluated(self, member: Source, times: int = 1) -> list[Task]:
        count = self._recipe.eval.episodes
        plays = choose_plays(member.tasks("eval"), count if count == "all" else count * times, self._recipe.seed)
        return list({task.id: task for task, _ in plays}.values())

    def _sample(self, member: Source) -> list[Task]:
        return [] if member.built_in else sample(member, _SAMPLED)

    def _fingerprints(self, source: Source) -> Fingerprints:
        if source not in self._prints:
            self._prints[source] = Fingerprints(source, play=self._recipe.check, concurrency=self._recipe.concurrency)
        return self._prints[source]


def without(key: str, items: Sequence[T], numbers: Collection[int], notes: list[str]) -> list[T]:
    """The `items` of the recipe's `key`, less those with these `numbers`, which repeat something held out."""
    if numbers and len(numbers) == len(items):
        raise InputError(f"Every row of {key} repeats a held-out task. Give other rows, or set eval.episodes = 0.")
    if numbers:
        notes.append(f"{key}: {_count(len(numbers), len(items), 'rows')}")
    return [item for number, item in enumerate(items) if number not in numbers]


def _count(left_out: int, total: int, what: str) -> str:
    return f"{left_out:,} of {total:,} {what} repeat a held-out task, and are left out."


def opens_quickly(source: Source) -> bool:
    """Then all its held-out tasks are kept out of training, and otherwise those that the run evaluates."""
    return source.built_in or source.only_prompts
