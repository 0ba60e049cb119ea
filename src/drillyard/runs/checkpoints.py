"""A run's checkpoints: each is a folder that appears whole, by one rename, or not at all."""

import json
import re
import shutil
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path

from pydantic import Field

from drillyard.core.errors import InputError
from drillyard.core.settings import Settings
from drillyard.runs.files import new_folder, to_json

_NAME = re.compile(r"(\d+)-[\w-]+-(\d{6,})")


class CheckpointSettings(Settings):
    every: int = Field(5, ge=1, description="Steps between checkpoints. The end of a stage always has one.")
    keep: int = Field(2, ge=1, description="How many of the newest stay. So does the best by held-out reward.")
    copy_to: str | None = Field(None, description="A second folder, which gets a copy of the run at each checkpoint.")


@dataclass(frozen=True, kw_only=True)
class Position:
    """How far a run had got: steps of its `index`-th stage, seconds in that stage, and the bytes in each log."""

    index: int
    stage: str
    step: int
    seconds: float
    logs: Mapping[str, int]

    @property
    def name(self) -> str:
        return f"{self.index:02d}-{self.stage}-{self.step:06d}"


class Checkpoints:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def all(self) -> list[Path]:
        """Oldest first."""
        found = [(match, path) for path in self.folder.glob("*") if (match := _NAME.fullmatch(path.name))]
        found.sort(key=lambda item: (int(item[0][1]), int(item[0][2])))
        return [path for _, path in found if not _is_a_copy(path)]

    def latest(self) -> tuple[Position, Path] | None:
        if not (paths := self.all()):
            return None
        try:
            return Position(**json.loads((paths[-1] / "position.json").read_bytes())), paths[-1]
        except (OSError, ValueError, TypeError) as error:
            raise InputError(f"Checkpoint {paths[-1]} is damaged. Move it away to use the one before.") from error

    def progress(self) -> tuple[int, ...]:
        """The stage's index and the step of the newest, or nothing."""
        return next((tuple(map(int, _NAME.findall(path.name)[0])) for path in reversed(self.all())), ())

    def add(self, position: Position, write: Callable[[Path], None]) -> None:
        """`write` fills the folder it is given."""
        if not (self.folder / position.name).exists():
            with new_folder(self.folder / position.name) as folder:
                write(folder)
                (folder / "position.json").write_text(to_json(asdict(position)), encoding="utf-8")

    def prune(self, keep: int, spare: str | None) -> None:
        for path in self.all()[:-keep]:
            if path.name != spare:
                # First out of sight, so that a kill leaves no half-deleted checkpoint.
                with suppress(OSError):  # In use. The next time will do.
                    path.rename(path.with_name(f".{path.name}.old"))
        for leftover in (*self.folder.glob(".*.old"), *self.folder.glob(".*.partial")):
            shutil.rmtree(leftover, ignore_errors=True)


def _is_a_copy(path: Path) -> bool:
    """Whether the user has saved a checkpoint under another name. A damaged one is ours, and `latest` says so."""
    with suppress(OSError, ValueError, TypeError):
        return Position(**json.loads((path / "position.json").read_bytes())).name != path.name
    return False
