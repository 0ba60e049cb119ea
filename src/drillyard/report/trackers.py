"""Metrics to trackio, TensorBoard and W&B, through Accelerate's trackers.

Each has a thread of its own, so one that fails, or waits for a network, costs the run a warning and no more.
"""

import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from importlib.util import find_spec
from queue import SimpleQueue
from time import monotonic
from typing import Any

from drillyard.core.errors import InputError, describe, suggest
from drillyard.core.seeds import derive
from drillyard.report.terminal import Terminal
from drillyard.runs.files import to_json
from drillyard.runs.folder import RunFolder

NAMES = ("trackio", "tensorboard", "wandb")
# By default it uploads the terminal, the command line and the git diff, any of which may hold a key.
_WANDB = {"console": "off", "x_disable_meta": True, "disable_git": True, "disable_code": True}
PROJECT = "drillyard"
CLOSING_SECONDS = 30.0

# (values, step), and None at the end.
_Queue = SimpleQueue[tuple[dict[str, float], int] | None]


class Trackers:
    def __init__(self, names: str | Sequence[str], folder: RunFolder, terminal: Terminal) -> None:
        given = dict.fromkeys([names] if isinstance(names, str) else names)
        self._names = [name for name in given if name != "none"]
        for name in self._names:
            if name not in NAMES:
                raise InputError(f"report_to: no tracker {name!r}. {suggest(name, NAMES)}")
        self._folder = folder
        self._terminal = terminal
        self._queues: dict[str, _Queue] = {}

    @contextmanager
    def started(self, recipe: Mapping[str, Any]) -> Iterator[None]:
        threads = {}
        for name in self._names:
            with self._guarded(name):
                tracker = self._make(name, recipe)
                self._queues[name] = queue = _Queue()
                threads[name] = threading.Thread(target=self._feed, args=(name, tracker, queue), daemon=True)
                threads[name].start()
        try:
            yield
        finally:
            for queue in list(self._queues.values()):
                queue.put(None)
            deadline = monotonic() + CLOSING_SECONDS
            for name, thread in threads.items():
                thread.join(max(deadline - monotonic(), 0))
                if thread.is_alive():
                    self._warn(name, f"It did not finish within {CLOSING_SECONDS:.0f} s.")

    def log(self, section: str, row: Mapping[str, Any], step: int) -> None:
        """The row's numbers, as `section/key`. `step` counts through all the stages."""
        for queue in list(self._queues.values()):
            queue.put((dict(_numbers(row, section)), step))

    def _make(self, name: str, recipe: Mapping[str, Any]) -> Any:
        if find_spec(name) is None:
            raise InputError(f"It is not installed: pip install {name}")
        from accelerate import PartialState, tracking

        PartialState()  # Accelerate's trackers refuse to work without it.
        # The same for a run that is resumed, and new for another run in the same folder.
        folder, written = self._folder.path.resolve(), self._folder.recipe_file.stat().st_mtime_ns
        mark = f"{derive(to_json(recipe), written) % 16**8:08x}"
        run = {"name": f"{folder.name}-{mark}", "config": dict(recipe), "resume": "allow"}
        makers: dict[str, Callable[[], Any]] = {
            "trackio": lambda: tracking.TrackioTracker(PROJECT, embed=False, **run),
            "tensorboard": lambda: tracking.TensorBoardTracker("tensorboard", folder),
            "wandb": lambda: tracking.WandBTracker(PROJECT, id=mark, dir=folder, settings=_WANDB, **run),
        }
        return makers[name]()

    def _feed(self, name: str, tracker: Any, queue: _Queue) -> None:
        with self._guarded(name):
            tracker.start()
            try:
                for values, step in iter(queue.get, None):
                    tracker.log(values, step=step)
            finally:
                tracker.finish()

    @contextmanager
    def _guarded(self, name: str) -> Iterator[None]:
        try:
            yield
        except (Exception, SystemExit) as error:
            self._queues.pop(name, None)
            self._warn(name, describe(error))

    def _warn(self, name: str, cause: str) -> None:
        self._terminal.warn_once(("tracker", name), f"The run goes on without the tracker {name}. {cause}")


def _numbers(value: Any, key: str) -> Iterator[tuple[str, float]]:
    """An interval's mean takes the interval's own name."""
    if isinstance(value, int | float):
        yield key, float(value)
    elif isinstance(value, Mapping):
        interval = set(value) == {"mean", "low", "high"}
        for name, item in value.items():
            if name not in ("step", "steps") or "/" in key:
                yield from _numbers(item, key if interval and name == "mean" else f"{key}/{name}")
