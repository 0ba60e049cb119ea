"""The episodes that go into the page: a bounded sample, in which rare endings are sure to be found."""

import json
from base64 import b64encode
from collections import defaultdict
from collections.abc import Mapping, Sequence
from io import BytesIO
from itertools import chain, islice, zip_longest
from pathlib import Path
from statistics import fmean
from typing import Any

from PIL import Image

from drillyard.core.images import MARK
from drillyard.core.seeds import derive
from drillyard.report.history import bins
from drillyard.report.terminal import printable
from drillyard.report.wording import ENDINGS, ending, endings, messages
from drillyard.runs.public import hider, public_error
from drillyard.runs.records import Record, read_heads, read_record

MOST_TASKS = 2000  # Listed with their rewards.
MOST_READ_TASKS = 200  # Of those, with an episode from each stage.
MOST_OF_AN_ENDING = 40  # Training episodes, for each stage.
HELD_OUT_CHARACTERS, TRAINING_CHARACTERS = 4_000_000, 2_000_000
MESSAGE_CHARACTERS, MOST_MESSAGES = 3000, 80
MOST_IMAGES, _IMAGE_SIDE = 300, 320
_LABEL_CHARACTERS = 160

Heads = Mapping[int, Record]  # By their place in the file.


class Selection:
    """Each text is stored once and named by its number, since episodes repeat their prompts and each other."""

    def __init__(self, recipe: Mapping[str, Any]) -> None:
        self._recipe, self._hide = recipe, hider(recipe)
        self._texts: dict[str, int] = {}
        self._size = 0
        self._sets: list[dict[str, Any]] = []
        self._tasks: list[dict[str, Any]] = []

    def data(self, images: Path) -> dict[str, Any]:
        """What the page's script reads. `images` is the run's folder of them."""
        files = (images / f"{digest}.png" for digest in dict.fromkeys(MARK.findall("".join(self._texts))))
        shown = {file.stem: _thumbnail(file) for file in islice(filter(Path.exists, files), MOST_IMAGES)}
        return {
            "endings": ENDINGS,
            "texts": list(self._texts),
            "sets": self._sets,
            "tasks": self._tasks,
            "images": shown,
        }

    def add_held_out(self, files: Mapping[str, Path], heads: Mapping[str, Heads]) -> None:
        """The same tasks from every stage, so that any two can be set side by side."""
        places: dict[str, dict[str, list[int]]] = defaultdict(lambda: defaultdict(list))
        by_ending: dict[tuple[str, ...], list[str]] = defaultdict(list)
        for stage, found in heads.items():
            for place, head in found.items():
                places[head["task"]][stage].append(place)
                by_ending[stage, *endings(head)].append(head["task"])
        sets = {stage: self._new_set(stage, "held out", len(found)) for stage, found in heads.items()}
        limit = self._size + HELD_OUT_CHARACTERS
        read = list(islice(dict.fromkeys(_in_turn(list(by_ending.values()))), MOST_READ_TASKS))
        for task in read:
            for stage, where in places[task].items() if self._size < limit else ():
                sets[stage].append(self._episode(read_record(files[stage], where[0])))
        for task in islice(dict.fromkeys([*read, *places]), MOST_TASKS):
            played = {stage: [heads[stage][place] for place in where] for stage, where in places[task].items()}
            difficulty = next(iter(played.values()))[0]["difficulty"]
            means = [_means(played.get(stage, ())) for stage in heads]
            self._tasks.append({"task": _label(task), "difficulty": _label(difficulty), "stages": means})

    def add_training(self, stage: str, kind: str, file: Path, share: float) -> None:
        """For each ending, episodes spread evenly over the stage. `share` is its part of the room for training."""
        by_ending = defaultdict(list)
        for place, head in read_heads(file):
            by_ending[endings(head)].append(place)
        if not by_ending:
            return
        episodes = self._new_set(stage, kind, sum(map(len, by_ending.values())))
        spread = [[near[-1] for near in reversed(bins(places, MOST_OF_AN_ENDING))] for places in by_ending.values()]
        limit = self._size + TRAINING_CHARACTERS * share
        for place in _in_turn(spread):
            if self._size < limit:
                episodes.append(self._episode(read_record(file, place)))
        episodes.sort(key=lambda episode: -episode["step"])

    def _new_set(self, stage: str, kind: str, total: int) -> list[dict[str, Any]]:
        self._sets.append({"stage": stage, "kind": kind, "total": total, "episodes": []})
        return self._sets[-1]["episodes"]

    def _episode(self, record: Record) -> dict[str, Any]:
        said = messages(record)
        if (extra := len(said) - MOST_MESSAGES) > 0:
            said[MOST_MESSAGES // 2 : -MOST_MESSAGES // 2] = [("note", f"{extra:,} messages are left out here.")]
        if record["error"]:
            said.append(("error", public_error(record["error"], self._recipe)))
        if tools := record.get("tools"):
            said.insert(0, ("tools", "\n\n".join(json.dumps(t.get("function", t), ensure_ascii=False) for t in tools)))
        self._size += 200 + 20 * len(said)
        return {
            "task": _label(record["task"]),
            "step": record.get("step"),
            "ending": ending(record),
            "endings": endings(record),
            "reward": record["reward"],
            "parts": [(_label(name), value) for name, value in record["parts"].items()],
            "turns": len(record["turns"]),
            "messages": [(_label(speaker), self._number(self._hide(text))) for speaker, text in said],
        }

    def _number(self, text: str) -> int:
        if (extra := len(text) - MESSAGE_CHARACTERS) > 0:
            half = MESSAGE_CHARACTERS // 2
            text = f"{text[:half]}\n[{extra:,} characters are left out here]\n{text[-half:]}"
        if (text := printable(text)) not in self._texts:
            self._texts[text] = len(self._texts)
            self._size += len(text)
        return self._texts[text]


def _thumbnail(file: Path) -> str:
    with Image.open(file) as image:
        image.thumbnail((_IMAGE_SIDE, _IMAGE_SIDE))
        image.save(small := BytesIO(), "JPEG", quality=85)
    return f"data:image/jpeg;base64,{b64encode(small.getvalue()).decode()}"


def _means(heads: Sequence[Record]) -> list[float] | None:
    """[reward, solved] of one task in one stage, or [reward] where `solved` is not reported."""
    scored = [head for head in heads if head["reward"] is not None]
    keys = ["reward", *(["solved"] if any(head["solved"] is not None for head in scored) else [])]
    return [round(fmean(head[key] or 0 for head in scored), 4) for key in keys] if scored else None


def _in_turn(lists: Sequence[Sequence[Any]]) -> list[Any]:
    """The first of each list, then the second of each, and so on."""
    return [item for item in chain.from_iterable(zip_longest(*lists)) if item is not None]


def _label(name: object) -> str:
    """Two long names stay distinct."""
    text = str(name)
    return printable(text if len(text) <= _LABEL_CHARACTERS else f"{text[:_LABEL_CHARACTERS]}... {derive(text):x}")
