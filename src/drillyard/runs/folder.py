"""The run folder: the one place that knows its file names. docs/run-folder.md describes the format."""

import json
import os
import platform
import shutil
import tomllib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from copy import deepcopy
from importlib.metadata import version
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from drillyard.core.errors import InputError
from drillyard.core.images import digests_in, file_of
from drillyard.core.textfile import read_text
from drillyard.runs import logs, migration
from drillyard.runs.checkpoints import Checkpoints
from drillyard.runs.files import copy_file, new_file, new_folder, replace_file, stamp, sync, to_json, to_jsonl
from drillyard.runs.migration import FORMAT
from drillyard.runs.records import Record

_PACKAGES = ("drillyard", "torch", "transformers", "peft", "accelerate")


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.recipe_file = path / "recipe.toml"
        self.report_file = path / "report.html"
        self.comparison_file = path / "compare.html"
        self.plots = path / "report_plots"
        self.inputs_file = path / "inputs.json"
        self.start = path / "start"
        self.answers_file = path / "answers.jsonl"
        self.demonstrations_file = path / "demonstrations.jsonl"
        self.rendered_file = path / "rendered.jsonl"
        self.images = path / "images"
        self.checkpoints = Checkpoints(path / "checkpoints")
        self._summary_file = path / "summary.json"
        self._metrics_file = path / "metrics.jsonl"
        self._template_file = path / "trained_template.jinja"
        self._interim_file = path / "interim.jsonl"
        self._versions_file = path / "versions.json"
        self._former_summary_file = path / "summary.before-upgrade.json"
        self._upgraded: dict[tuple[int, int], dict[str, Any]] = {}  # By the stamp of the older summary.

    def exists(self) -> bool:
        return self._summary_file.is_file()

    def has_begun(self) -> bool:
        """Whether it has a result or a checkpoint. Until then another run may take its place."""
        return self.exists() and bool(self.stages() or self.checkpoints.all())

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Be the only writer, of a run in today's format. The system frees the lock if the process dies."""
        lock = FileLock(self.path / ".lock", timeout=0)
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock.acquire()
        except Timeout:
            raise InputError(f"Another process is training in {self.path}. Stop it, or give another --out.") from None
        except OSError as error:
            raise InputError(f"Cannot write to {self.path}: {error.strerror}. Give another --out.") from error
        try:
            if self.exists():
                self.check_resumable()
                if "migrated" in self.summary() and not self._former_summary_file.exists():
                    copy_file(self._summary_file, self._former_summary_file)
                if self._upgraded:
                    self.write_stages(self.stages())
            yield
        finally:
            lock.release()

    def check_free(self) -> None:
        """Refuse a folder that is not a run, if a run would overwrite something in it."""
        folders = (self.start, self.plots, self.checkpoints.folder, self.path / "episodes")
        ours = (*self._fixed_files(), self.report_file, self.comparison_file, self.answers_file)
        ours += (*self._logs(), *folders)
        if clash := next((path for path in ours if os.path.lexists(path)), None):
            lost = " If it is a run that has lost its summary.json, restore that." * bool(self.checkpoints.all())
            raise InputError(
                f"{self.path} is not a run folder, and a run would overwrite {clash}. Give another --out.{lost}"
            )

    def create(self, recipe_text: str, template: str | None) -> None:
        """`template` is the recipe's own chat template, kept so that the run does not depend on its file."""
        if not self.exists():
            self.check_free()
        self._write_summary({"format": FORMAT, "stages": []})  # First, as the proof that the rest is ours.
        for path in self._fixed_files():
            path.unlink(missing_ok=True)
        shutil.rmtree(self.start, ignore_errors=True)
        versions = {"python": platform.python_version()} | {name: version(name) for name in _PACKAGES}
        replace_file(self._versions_file, to_json(versions, indent=2) + "\n")
        replace_file(self.recipe_file, recipe_text)
        if template is not None:
            replace_file(self._template_file, template)
        self._metrics_file.touch()

    def recipe(self) -> dict[str, Any]:
        """The stored recipe's values."""
        self.summary()  # It refuses a folder that is not a run.
        return migration.without_removed_keys(self.as_begun(self._stored_recipe()))

    def as_begun(self, recipe: Mapping[str, Any]) -> dict[str, Any]:
        """A recipe's values, with the defaults under which this run began, if it got anywhere."""
        return migration.as_begun(recipe, self.summary()) if self.has_begun() else dict(recipe)

    def allows_response_template(self) -> bool:
        return not self.exists() or migration.allows_response_template(self.summary())

    def former_digests(self) -> dict[str, str]:
        return migration.former_digests(self._stored_recipe())

    def template(self) -> str | None:
        return read_text(self._template_file) if self._template_file.exists() else None

    def summary(self) -> dict[str, Any]:
        if not self.exists():
            raise InputError(f"{self.path} is not a run folder: it has no summary.json.")
        try:
            summary = json.loads(self._summary_file.read_bytes())
            newer = summary["format"] > FORMAT
            if not (newer or isinstance(summary["stages"], list)):
                raise TypeError
        except (ValueError, TypeError, KeyError) as error:
            raise InputError(f"{self._summary_file} is not the summary of a Drillyard run.") from error
        if newer:
            raise InputError(f"{self.path} was written by a newer Drillyard, in format {summary['format']}. Upgrade.")
        if summary["format"] == FORMAT:
            return summary
        if (key := stamp(self._summary_file)) not in self._upgraded:
            self._upgraded[key] = migration.upgrade_summary(summary, self._stored_recipe(), self.path)
        return deepcopy(self._upgraded[key])

    def stages(self) -> list[dict[str, Any]]:
        """Those that are trained and evaluated."""
        return self.summary()["stages"]

    def write_stages(self, stages: list[dict[str, Any]]) -> None:
        self._write_summary(self.summary() | {"stages": stages})

    def checkpoint(self, *, best: bool = False) -> Path:
        """The newest, or the best by its reward on half of the held-out tasks."""
        self.summary()
        if not (paths := self.checkpoints.all()):
            raise InputError(f"Run {self.path} has no checkpoint yet.")
        if not best:
            return paths[-1]
        if (name := self._best()) is None:
            raise InputError(
                f"Run {self.path} has no best checkpoint, as none was evaluated with few episodes excluded."
            )
        return self.checkpoints.folder / name

    def prune(self, keep: int) -> None:
        self.checkpoints.prune(keep, spare=self._best())

    def is_ahead_of(self, other: "RunFolder") -> bool:
        def progress(run: RunFolder) -> tuple[tuple[int, ...], int]:
            return run.checkpoints.progress(), len(run.stages()) if run.exists() else 0

        if not self.checkpoints.all():  # They may have been deleted.
            return self._has_trained() and progress(self)[1] > progress(other)[1]
        return progress(self) > progress(other)

    def copy_to(self, other: "RunFolder") -> None:
        """Make `other` a run folder that can be resumed. Checkpoints go last, as each relies on the rest."""

        def there(path: Path) -> Path:
            return other.path / path.relative_to(self.path)

        def copy_folder(path: Path) -> None:
            if path.exists() and not there(path).exists():
                with new_folder(there(path)) as partial:
                    shutil.copytree(path, partial, dirs_exist_ok=True)

        if not other.exists():
            other.check_free()
            other._write_summary({"format": FORMAT, "stages": []})
        for path in (*self._fixed_files(), *self.path.glob("episodes/*.eval.jsonl"), *self.images.glob("*.png")):
            copy_file(path, there(path))
        for path in (*self._logs(), self.answers_file):
            logs.copy(path, there(path))
        copy_folder(self.start)
        if copy_file(self._summary_file, other._summary_file):  # The report is large, so only as a stage ends.
            copy_file(self.report_file, other.report_file)
        for path in self.checkpoints.all():
            copy_folder(path)

    def write_demonstrations(self, rows: Iterable[Mapping[str, Any]]) -> None:
        """Those that search found. An empty file says that it found none."""
        replace_file(self.demonstrations_file, to_jsonl(rows))

    def demonstrations(self) -> list[dict[str, Any]]:
        return list(logs.read(self.demonstrations_file))

    def write_rendered(self, pieces: Iterable[tuple[str, bool]]) -> None:
        """One demonstration as the model reads it: each piece of its text, and whether that is trained on."""
        replace_file(self.rendered_file, to_jsonl({"text": text, "trained": trained} for text, trained in pieces))

    def rendered(self) -> list[dict[str, Any]]:
        return list(logs.read(self.rendered_file))

    def log_interim(self, row: Mapping[str, Any]) -> None:
        logs.append(self._interim_file, [row])

    def interim(self) -> list[dict[str, Any]]:
        """Evaluations in mid-stage."""
        summary = self.summary()
        return [migration.upgrade_interim(row, summary) for row in logs.read(self._interim_file)]

    def log_step(self, metrics: Mapping[str, Any], episodes: Iterable[Record]) -> None:
        logs.append(self.episodes_file(metrics["stage"], "train"), map(self._keeping_images, episodes))
        logs.append(self._metrics_file, [metrics])

    def metrics(self) -> list[dict[str, Any]]:
        return list(logs.read(self._metrics_file))

    def write_evaluation(self, stage: str, episodes: Iterable[Record], split: str = "eval") -> str:
        """Return what a result of these episodes has as its `episodes_file`."""
        replace_file(file := self.episodes_file(stage, split), to_jsonl(map(self._keeping_images, episodes)))
        return file.relative_to(self.path).as_posix()

    def file_of(self, result: Mapping[str, Any]) -> Path:
        """Where the episodes of one of the summary's results are."""
        return self.path / "episodes" / Path(result["episodes_file"]).name

    def episodes_of(self, result: Mapping[str, Any]) -> Iterator[Record]:
        return logs.read(self.file_of(result))

    def episodes(self, stage: str, split: str) -> Iterator[Record]:
        return logs.read(self.episodes_file(stage, split))

    def log_sizes(self) -> dict[str, int]:
        """The bytes in each log, once they are safely on disk."""
        for path in self._logs():
            sync(path)
        return {path.relative_to(self.path).as_posix(): path.stat().st_size for path in self._logs()}

    def rewind_logs(self, sizes: Mapping[str, int]) -> list[Path]:
        """Drop what was logged after a checkpoint, and any torn line. Return the logs that had such a line."""
        return [path for path in self._logs() if logs.cut(path, sizes.get(path.relative_to(self.path).as_posix(), 0))]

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
        ranked = [row for row in (*self.interim(), *self.stages()) if row.get("selection") is not None]
        scores = [(row["selection"], row["checkpoint"]) for row in ranked if row["checkpoint"] in held]
        return max(scores, default=(0, None))[1]

    def _has_trained(self) -> bool:
        return self.exists() and any(stage["checkpoint"] for stage in self.stages())

    def check_resumable(self) -> None:
        """With no checkpoint a run starts over, which may drop only the steps before its first was due."""
        if self.checkpoints.all():
            return
        steps = len(self.metrics())
        if self._has_trained() or (steps and steps > self._stored_recipe()["checkpoint"]["every"]):
            raise InputError(
                f"{self.path} holds a run whose checkpoints are gone, so training there again would replace its logs "
                "and results. Restore them, or give another --out."
            )

    def _stored_recipe(self) -> dict[str, Any]:
        try:
            return tomllib.loads(read_text(self.recipe_file))
        except tomllib.TOMLDecodeError as error:
            raise InputError(f"{self.recipe_file} is damaged: it is not valid TOML. {error}") from None

    def _write_summary(self, summary: Mapping[str, Any]) -> None:
        replace_file(self._summary_file, to_json(summary, indent=2) + "\n")
        self._upgraded.clear()

    def _fixed_files(self) -> list[Path]:
        """Those that do not change from step to step."""
        begun = [self._versions_file, self.recipe_file, self.inputs_file, self._template_file]
        return [*begun, self.demonstrations_file, self.rendered_file, self._former_summary_file]

    def _logs(self) -> list[Path]:
        paths = (self._metrics_file, self._interim_file, *self.path.glob("episodes/*.train.jsonl"))
        return [path for path in paths if path.exists()]

    def episodes_file(self, stage: str, split: str) -> Path:
        return self.path / "episodes" / f"{stage}.{split}.jsonl"
