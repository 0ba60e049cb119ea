"""One environment's held-out tasks, by content, and whether a task or a conversation repeats one of them.

Tasks that open alike are one task, unless the environment is seen to hide part of a task behind its tools, as Wordle
does. Then they must also play alike.
"""

from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import Any

from drillyard.core.episode import Message, Reply, Task, ToolCall, text_of
from drillyard.evaluation.audit.probes import Replaying
from drillyard.evaluation.fingerprints import Fingerprints, key_for, prompts_of, row_prompt

# A reply, and the text of each message that answered it.
_Exchange = tuple[Reply, list[str]]


class HeldOutTasks:
    """`others` are a few training tasks, which help to show what tells this environment's tasks apart."""

    def __init__(self, prints: Fingerprints, tasks: Sequence[Task], others: Sequence[Task] = ()) -> None:
        self.tasks = tasks
        self._prints = prints
        opened = [(t, p) for t, p in zip([*tasks, *others], prints.openings([*tasks, *others]), strict=True) if p]
        self._key = key_for(prompt for _, prompt in opened)
        alike = defaultdict(list)
        for task, prompt in opened:
            alike[self._key(prompt)].append(task)
        self._by_play = any(len(set(prints.plays(group[:8]))) > 1 for group in alike.values() if group[1:])
        ids = {task.id for task in tasks}
        self._by_prompt = {key: held for key, group in alike.items() if (held := [t for t in group if t.id in ids])}
        # A task may wrap a row's question in other text, and a conversation that was made from the same row lacks that.
        columns = defaultdict(set)
        for task in tasks:
            for name, cell in task.data.items():
                if _is_prompt(cell):
                    columns[name].add(self._key(row_prompt({**task.data, "prompt": cell})))
        self._rows = {key for keys in columns.values() if len(keys) * 2 > len(tasks) > 1 for key in keys}

    def repeated_by(self, prints: Fingerprints, tasks: Sequence[Task]) -> list[list[Task]]:
        """For each of these tasks, of this environment or another, the held-out ones that it repeats."""
        found = [self._by_prompt.get(self._key(prompt), []) if prompt else [] for prompt in prints.openings(tasks)]
        if not (self._by_play and prints.may_play):
            return found
        doubtful = [task for task, held in zip(tasks, found, strict=True) if held]
        candidates = list({task.id: task for held in found for task in held}.values())
        own = dict(zip((task.id for task in candidates), self._prints.plays(candidates), strict=True))
        theirs = dict(zip((task.id for task in doubtful), prints.plays(doubtful), strict=True))
        return [[h for h in held if own[h.id] == theirs[task.id]] for task, held in zip(tasks, found, strict=True)]

    def trained_on(self, trained: Collection[str], known: Sequence[Task]) -> set[str]:
        """The ids of those that an earlier run trained on, from its prompts' fingerprints and ids of `known` tasks."""
        opened = {task.id for key, held in self._by_prompt.items() if key in trained for task in held}
        if self._by_play and opened and (played := [task for task in known if task.id in trained]):
            return opened & {task.id for held in self.repeated_by(self._prints, played) for task in held}
        return opened

    def shown_in(self, conversations: Sequence[Sequence[Message]], evaluated: Collection[str]) -> set[int]:
        """The numbers of the conversations that hold one of these tasks.

        Where tasks open alike, a conversation's moves are sent to the `evaluated` ones, and must get the same results.
        """
        shown, doubtful = set(), list[tuple[int, Task, list[_Exchange]]]()
        for number, messages in enumerate(conversations):
            for prompt in prompts_of(messages):
                held = self._by_prompt.get(self._key(prompt), [])
                exchanges = _exchanges(messages[prompt.length :]) if held and self._by_play else []
                if exchanges and exchanges[0][1]:
                    doubtful += [(number, task, exchanges) for task in held if task.id in evaluated or not held[1:]]
                elif held or self._key(prompt) in self._rows:
                    shown.add(number)
        for turns in (1, None):  # The first move rules out most, and many conversations share it.
            doubtful = self._consistent(doubtful, turns)
        return shown | {number for number, _, _ in doubtful}

    def _consistent(self, trials: Sequence[tuple[int, Task, list[_Exchange]]], turns: int | None) -> list[Any]:
        keys = [(task.id, repr([reply for reply, _ in exchanges[:turns]])) for _, task, exchanges in trials]
        distinct = dict(zip(keys, trials, strict=True))
        policy = Replaying([[reply for reply, _ in exchanges[:turns]] for _, _, exchanges in distinct.values()])
        played = self._prints.episodes(policy, [(task, seed) for seed, (_, task, _) in enumerate(distinct.values())])
        heard = {
            key: [text_of(message).strip() for turn in episode.turns for message in turn.results]
            for key, episode in zip(distinct, played, strict=True)
        }
        logged = ([text for _, texts in exchanges[:turns] for text in texts] for _, _, exchanges in trials)
        return [
            t for t, key, texts in zip(trials, keys, logged, strict=True) if all(map(str.__eq__, heard[key], texts))
        ]


def _is_prompt(cell: Any) -> bool:
    """Text, or messages of text. Any other column is the user's own, and may hold anything."""
    if isinstance(cell, list) and cell:
        return all(isinstance(m, dict) and isinstance(m.get("role"), str) and _is_text(m.get("content")) for m in cell)
    return isinstance(cell, str) and bool(cell.strip())


def _is_text(content: Any) -> bool:
    if isinstance(content, list):
        return all(isinstance(part, dict) and isinstance(part.get("text", ""), str) for part in content)
    return isinstance(content, str | None)


def _exchanges(messages: Sequence[Message]) -> list[_Exchange]:
    """`messages` begin with one of the assistant's."""
    found: list[_Exchange] = []
    for message in messages:
        if message["role"] == "assistant":
            functions = (call["function"] for call in message.get("tool_calls") or ())
            calls = tuple(ToolCall(name=function["name"], arguments=function["arguments"]) for function in functions)
            found.append((Reply(text=text_of(message), calls=calls), []))
        else:
            found[-1][1].append(text_of(message).strip())
    return found
