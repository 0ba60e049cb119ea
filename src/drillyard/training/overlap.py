"""Playing the next step's episodes during this step's update, for a sampler that has weights of its own."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import AbstractContextManager
from typing import TypeVar

from drillyard.training.stage import Batch

T = TypeVar("T")


class Overlap:
    """While it is `holding`, the sampler keeps to the weights that it was last sent. Nothing runs between steps."""

    def __init__(self, holding: Callable[[], AbstractContextManager[None]]) -> None:
        self._holding = holding
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="drillyard-update")
        self._played: Batch | Exception | None = None

    def together(self, update: Callable[[], T], play: Callable[[], Batch]) -> T:
        """The update's result. The episodes stay on this thread, which some environments need."""
        updating = None
        try:
            with self._holding():
                updating = self._thread.submit(update)
                self._played = play()
        except Exception as error:  # It is the next step's, and this one is finished and saved first.
            self._played = error
        finally:
            wait([updating] if updating else [])
        return updating.result() if updating else update()

    def take(self) -> Batch | None:
        """None if nothing was played ahead, as at the start and after a resume."""
        played, self._played = self._played, None
        if isinstance(played, Exception):
            raise played
        return played
