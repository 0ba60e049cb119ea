"""GRPO that plays the next step's episodes during this step's update, for a sampler that has weights of its own."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import AbstractContextManager
from typing import Any

from drillyard.engine.model.language_model import LanguageModel
from drillyard.training.groups import GroupPlayer
from drillyard.training.grpo import Grpo
from drillyard.training.settings import GrpoSettings
from drillyard.training.stage import Batch


class OverlappedGrpo(Grpo):
    """While it is `holding`, the sampler keeps to the weights that it was last sent. Nothing runs between steps."""

    def __init__(
        self,
        model: LanguageModel,
        player: GroupPlayer,
        settings: GrpoSettings,
        holding: Callable[[], AbstractContextManager[None]],
    ) -> None:
        super().__init__(model, player, settings)
        self._holding = holding
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="drillyard-update")
        self._played: Batch | Exception | None = None

    def gather(self, step: int) -> Batch:
        """Nothing has been played ahead at the start, or after a resume."""
        played, self._played = self._played, None
        if isinstance(played, Exception):
            raise played
        return played or self._player.play(step)

    def learn(self, step: int, batch: Batch) -> dict[str, Any]:
        """The update goes to another thread. The episodes stay on this one, which some environments need."""
        if step == self._settings.steps:
            return super().learn(step, batch)
        self._player.move_past(batch)
        updating = None
        try:
            with self._holding():
                updating = self._thread.submit(self._update, step, batch)
                self._played = self._player.play(step + 1)
        except Exception as error:  # It is the next step's, and this one is finished and saved first.
            self._played = error
        finally:
            wait([updating] if updating else [])
        return updating.result() if updating else self._update(step, batch)
