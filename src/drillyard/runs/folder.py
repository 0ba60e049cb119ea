"""The run folder: the one place that knows its file names. docs/run-folder.md describes the format."""

import json
import os
import platform
import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from drillyard.core.errors import InputError
from drillyard.core.images import digests_in, file_of
from drillyard.core.textfile import read_text
from drillyard.runs.checkpoints import Checkpoints
from drillyard.runs.files import new_file, new_folder, replace_file, sync, to_json, to_jsonl
from drillyard.runs.records import Record

FORMAT = 1

_PACKAGES = ("drillyard", "torch", "transformers", "peft", "accelerate")


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.recipe_file = path / "recipe.toml"
        self.report_file = path / "report.html"
        self.start = path / "start"
        self.answers_file = path / "answers.jsonl"
        self.images = path / "images"
        self.checkpoints = Checkpoints(path / "checkpoints")
        self._summary_file = path / "summary.json"
        self._metrics_file = path / "metrics.jsonl"
        self._template_file = path / "trained_template.jinja"
        self._interim_file = path / "interim.jsonl"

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
        if (self.path / "versions.json").exists() and (self.checkpoints.all() or any(self.path.glob("episodes/*"))):
            raise InputError(
                f"{self.path} holds a run that has lost its summary.json. Restore it, or give another --out."
            )
        ours = (self.recipe_file, self.report_file, self.start, self.checkpoints.folder, self.path / "episodes")
        clash = next((path for path in (*ours, *self._logs()) if path.exists()), None)
        if clash and not (self.path / "versions.json").exists():
            raise InputError(f"{self.path} is not a run folder, and a run would overwrite {clash}. Give another --out.")

    def create(self, recipe_text: str, template: str | None) -> None:
        """`template` is the recipe's own chat template, kept so that the run does not depend on its file."""
        versions = {"python": platform.python_version()} | {name: version(name) for name in _PACKAGES}
        replace_file(self.path / "versions.json", to_json(versions, indent=2) + "\n")
        replace_file(self.recipe_file, recipe_text)
        self._template_file.unlink(missing_ok=True)
        if template is not None:
            replace_file(self._template_file, template)
        shutil.rmtree(self.start, ignore_errors=True)
        self._metrics_file.touch()
        self.write_stages([])

    def template(self) -> str | None:
        return read_text(self._template_file) if self._template_file.exists() else None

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

    def checkpoint(self, *, best: bool = False) -> Path:
        """The newest, or the best by held-out reward."""
        self.summary()
        if not (paths := self.checkpoints.all()):
            raise InputError(f"Run {self.path} has no checkpoint yet.")
        if not best:
            return paths[-1]
        if (name := self._best()) is None:
            raise InputError(f"Run {self.path} has no best checkpoint, because none was evaluated.")
        return self.checkpoints.folder / name

    def prune(self, keep: int) -> None:
        self.checkpoints.prune(keep, spare=self._best())

    def is_ahead_of(self, other: "RunFolder") -> bool:
        def progress(run: RunFolder) -> tuple[tuple[int, ...], int]:
            return run.checkpoints.progress(), len(run.stages()) if run.exists() else 0

        return bool(self.checkpoints.all()) and progress(self) > progress(other)

    def copy_to(self, other: "RunFolder") -> None:
        """Make `other` a run folder that can be resumed. The summary goes last, as it speaks of the rest."""

        def copy_file(path: Path) -> None:
            target = other.path / path.relative_to(self.path)
            if path.exists() and not (target.exists() and _stamp(target) == _stamp(path)):
                with new_file(target) as partial:
                    shutil.copy2(path, partial)

        files = [self.path / "versions.json", self.recipe_file, self._template_file, self.report_file, *self._logs()]
        for path in (*files, self.answers_file, *self.path.glob("episodes/*.eval.jsonl"), *self.images.glob("*.png")):
            copy_file(path)
        for path in (self.start, *self.checkpoints.all()):
            if path.exists() and not (target := other.path / path.relative_to(self.path)).exists():
                with new_folder(target) as partial:
                    shutil.copytree(path, partial, dirs_exist_ok=True)
        copy_file(self._summary_file)

    def log_interim(self, row: Mapping[str, Any]) -> None:
        _append(self._interim_file, [row])

    def interim(self) -> list[dict[str, Any]]:
        """Evaluations in mid-stage."""
        return list(_read(self._interim_file))

    def log_step(self, metrics: Mapping[str, Any], episodes: Iterable[Record]) -> None:
        _append(self.episodes_file(metrics["stage"], "train"), map(self._keeping_images, episodes))
        _append(self._metrics_file, [metrics])

    def metrics(self) -> list[dict[str, Any]]:
        return list(_read(self._metrics_file))

    def write_evaluation(self, stage: str, episodes: Iterable[Record], split: str = "eval") -> None:
        replace_file(self.episodes_file(stage, split), to_jsonl(map(self._keeping_images, episodes)))

    def episodes(self, stage: str, split: str) -> Iterator[Record]:
        return _read(self.episodes_file(stage, split))

    def log_sizes(self) -> dict[str, int]:
        """The bytes in each log, once they are safely on disk."""
        for path in self._logs():
            sync(path)
        return {path.relative_to(self.path).as_posix(): path.stat().st_size for path in self._logs()}

    def rewind_logs(self, sizes: Mapping[str, int]) -> list[Path]:
        """Drop what was logged after a checkpoint, and any torn line. Return the logs that had such a line."""
        torn = []
        for path in self._logs():
            os.truncate(path, size := min(path.stat().st_size, sizes.get(path.relative_to(self.path).as_posix(), 0)))
            with path.open("rb") as file:
                whole = sum(len(line) for line in file if line.endswith(b"\n"))
            if whole < size:
                os.truncate(path, whole)
                torn.append(path)
        return torn

    def _keeping_images(self, record: Record) -> Record:
        heard = [
            *(message["content"] for message in record["opening"]),
            *(r for t in record["turns"] for r in t["results"]),
        ]
        for source in map(file_of, digests_in("".join(heard))):
            if not (self.images / source.name).exists():
                with new_file(self.images / source.name) as partial:
                    shutil.copyfile(source, partial)
        return record

    def _best(self) -> str | None:
        held = {path.name for path in self.checkpoints.all()}
        evaluated = [row for row in (*self.interim(), *self.stages()) if row["reward"] and row["checkpoint"] in held]
        return max(((row["reward"]["mean"], row["checkpoint"]) for row in evaluated), default=(0, None))[1]

    def _logs(self) -> list[Path]:
        logs = (self._metrics_file, self._interim_file, *self.path.glob("episodes/*.train.jsonl"))
        return [path for path in logs if path.exists()]

    def episodes_file(self, stage: str, split: str) -> Path:
        return self.path / "episodes" / f"{stage}.{split}.jsonl"


def _stamp(path: Path) -> tuple[int, int]:
    return path.stat().st_size, path.stat().st_mtime_ns


def _append(path: Path, rows: Iterable[Any]) -> None:
    path.parent.mkdir(exist_ok=True)
    with path.open("ab") as file:
        file.write(to_jsonl(rows).encode())


def _read(path: Path) -> Iterator[Any]:
    """Whole lines only: the last may still be being written."""
    if path.exists():
        with path.open("rb") as file:
            for number, line in enumerate(file, 1):
                try:
                    yield from [json.loads(line)] if line.endswith(b"\n") else []
                except ValueError:
                    raise InputError(f"{path}, line {number} is damaged. Delete that line.") from None
