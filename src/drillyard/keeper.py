"""Saving a run's checkpoints: which stay, and their copy in a second folder."""

from dataclasses import replace
from pathlib import Path

from drillyard.model.language_model import LanguageModel
from drillyard.report.terminal import Terminal
from drillyard.runs.checkpoints import CheckpointSettings, Position
from drillyard.runs.folder import RunFolder
from drillyard.training.checkpoint import write_tensors
from drillyard.training.stage import Stage


class Keeper:
    def __init__(
        self, folder: RunFolder, model: LanguageModel, settings: CheckpointSettings, terminal: Terminal
    ) -> None:
        self._folder = folder
        self._model = model
        self._settings = settings
        self._terminal = terminal

    def save(self, stage: Stage, position: Position) -> None:
        self._folder.checkpoints.add(
            replace(position, logs=self._folder.log_sizes()),
            lambda folder: write_tensors(folder, self._model.snapshot(), stage.state()),
        )
        self.tidy()

    def tidy(self) -> None:
        """Drop old checkpoints and bring the copy up to date. A copy that fails does not stop the run."""
        self._folder.prune(self._settings.keep)
        if self._settings.copy_to:
            copy = RunFolder(Path(self._settings.copy_to).expanduser())
            try:
                self._folder.copy_to(copy)
                copy.prune(self._settings.keep)
            except OSError as error:
                self._terminal.note(f"Warning: the checkpoint was not copied to {copy.path}: {error}", style="yellow")
