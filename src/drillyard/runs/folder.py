"""The run folder: the one place that knows its file names. docs/run-folder.md describes the format."""

import json
import os
import platform
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from drillyard.errors import InputError
from drillyard.runs.checkpoints import Checkpoints
from drillyard.runs.files import replace_file, sync, to_json, to_jsonl
from drillyard.runs.records import Record

FORMAT = 1

_PACKAGES = ("drillyard", "torch", "transformers", "peft", "accelerate")


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.recipe_file = path / "recipe.toml"
        self.report_file = path / "report.html"
        self.checkpoints = Checkpoints(path / "checkpoints")
        self._summary_file = path / "summary.json"
        self._metrics_file = path / "metrics.jsonl"

    def exists(self) -> bool:
        return self._summary_file.is_file()

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Be the only writer. The system frees the lock if the process dies."""
        lock = FileLock(self.path / ".lock", timeout=0)
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock.acquire()
        except Timeout:
            raise InputError(f"Another process is training in {self.path}. Stop it, or give another --out.") from None
        except OSError as error:
            raise InputError(f"Cannot write to {self.path}: {error.strerror}. Give another --out.") from error
        try:
            yield
        finally:
            lock.release()

    def check_free(self) -> None:
        """Refuse a folder that is not a run, if a run would overwrite something in it."""
        ours = (self.recipe_file, self.report_file, self._metrics_file, self.checkpoints.folder, self.path / "episodes")
        if not (self.path / "versions.json").exists() and (clash := next((p for p in ours if p.exists()), None)):
            raise InputError(f"{self.path} is not a run folder, and a run would overwrite {clash}. Give another --out.")

    def create(self, recipe_text: str) -> None:
        versions = {"python": platform.python_version()} | {name: version(name) for name in _PACKAGES}
        replace_file(self.path / "versions.json", to_json(versions, indent=2) + "\n")
        replace_file(self.recipe_file, recipe_text)
        self._metrics_file.touch()
        self.write_stages([])

    def summary(self) -> dict[str, Any]:
        if not self.exists():
            raise InputError(f"{self.path} is not a run folder: it has no summary.json.")
        try:
            summary = json.loads(self._summary_file.read_bytes())
            newer = summary["format"] > FORMAT
        except (ValueError, TypeError, KeyError) as error:
            raise InputError(f"{self._summary_file} is not the summary of a Drillyard run.") from error
        if newer:
            raise InputError(f"{self.path} was written by a newer Drillyard, in format {summary['format']}. Upgrade.")
        return summary

    def stages(self) -> list[dict[str, Any]]:
        """Those that are trained and evaluated."""
        return self.summary()["stages"]

    def write_stages(self, stages: list[dict[str, Any]]) -> None:
        replace_file(self._summary_file, to_json({"format": FORMAT, "stages": stages}, indent=2) + "\n")

    def log_step(self, metrics: Mapping[str, Any], episodes: Iterable[Record]) -> None:
        _append(self._episodes_file(metrics["stage"], "train"), episodes)
        _append(self._metrics_file, [metrics])

    def metrics(self) -> list[dict[str, Any]]:
        return list(_read(self._metrics_file))

    def write_evaluation(self, stage: str, episodes: Iterable[Record]) -> None:
        replace_file(self._episodes_file(stage, "eval"), to_jsonl(episodes))

    def episodes(self, stage: str, split: str) -> Iterator[Record]:
        return _read(self._episodes_file(stage, split))

    def log_sizes(self) -> dict[str, int]:
        """The bytes in each log, once they are safely on disk."""
        for path in self._logs():
            sync(path)
        return {path.relative_to(self.path).as_posix(): path.stat().st_size for path in self._logs()}

    def rewind_logs(self, sizes: Mapping[str, int]) -> None:
        """Drop what was logged after a checkpoint: those steps are about to be taken again."""
        for path in self._logs():
            os.truncate(path, min(path.stat().st_size, sizes.get(path.relative_to(self.path).as_posix(), 0)))

    def _logs(self) -> list[Path]:
        return [path for path in (self._metrics_file, *self.path.glob("episodes/*.train.jsonl")) if path.exists()]

    def _episodes_file(self, stage: str, split: str) -> Path:
        return self.path / "episodes" / f"{stage}.{split}.jsonl"


def _append(path: Path, rows: Iterable[Any]) -> None:
    path.parent.mkdir(exist_ok=True)
    with path.open("ab") as file:
        file.write(to_jsonl(rows).encode())


def _read(path: Path) -> Iterator[Any]:
    """Whole lines only: the last may still be being written."""
    if path.exists():
        with path.open("rb") as file:
            yield from (json.loads(line) for line in file if line.endswith(b"\n"))
