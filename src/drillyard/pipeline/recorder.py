"""The main process's record of a run: the folder, its copy, and the observer who is told of each thing written."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from torch import Tensor

from drillyard.core.errors import InputError
from drillyard.core.textfile import user_path
from drillyard.evaluation.held_out import Played
from drillyard.pipeline.stages import Plan
from drillyard.report.observer import Observer
from drillyard.runs.checkpoints import CheckpointSettings, Position
from drillyard.runs.folder import RunFolder
from drillyard.runs.records import Record, episode_metrics, read_heads, record_of
from drillyard.runs.results import Result, played_as, ranking, require_a_score, result, stage_result
from drillyard.training.checkpoint import read_stage_state, read_weights, write_tensors


@dataclass(frozen=True, kw_only=True)
class Resumed:
    """Where a run goes on from: the number of stages that are over, and the newest checkpoint if there is one."""

    finished: int
    position: Position | None = None
    weights: Mapping[str, Tensor] = field(default_factory=dict)
    stage_state: Mapping[str, Any] = field(default_factory=dict)
    evaluated: bool = False


class RunRecorder:
    def __init__(self, folder: RunFolder, settings: CheckpointSettings, observer: Observer, *, one_task: bool) -> None:
        self.folder = folder
        self.observer = observer
        self._settings = settings
        self._one_task = one_task
        self._stages: list[dict[str, Any]] = []

    def resume(self, plans: Sequence[Plan]) -> Resumed:
        """Go back to the newest checkpoint."""
        position, path = self.folder.checkpoints.latest() or (None, None)
        stages = self.folder.stages()
        if position is None or path is None:
            self.folder.rewind_logs({})
            self._stages = [stage for stage in stages if stage["kind"] == "baseline"]
            resumed = Resumed(finished=len(self._stages))
        else:
            trained = plans[position.index].ends_after(position.step, self.folder.metrics)
            ended = [stage for stage in stages[position.index :][:1] if trained and stage["steps"] == position.step]
            self._stages = stages[: position.index] + ended
            weights, state = read_weights(path), {} if trained else read_stage_state(path)
            for torn in self.folder.rewind_logs(position.logs):
                self.observer.terminal.warn_once(torn, f"{torn} was cut in mid-line, and that line is dropped.")
            evaluated = any(row["checkpoint"] == position.name for row in self.folder.interim())
            for last in stages[len(self._stages) :] if not evaluated else ():  # A finished stage has been extended.
                if evaluated := bool(last["reward"]) and last["checkpoint"] == position.name:
                    self.folder.log_interim(last | {"stage": position.stage, "step": position.step})
            resumed = Resumed(
                finished=len(self._stages), position=position, weights=weights, stage_state=state, evaluated=evaluated
            )
            self.observer.terminal.note(f"Resuming after step {position.step} of {position.stage}.")
        self.observer.began([plan.name for plan in plans], self._stages)
        return resumed

    def save(self, position: Position, weights: dict[str, Tensor], stage_state: Mapping[str, Any]) -> None:
        position = replace(position, logs=self.folder.log_sizes())
        self.folder.checkpoints.add(position, lambda folder: write_tensors(folder, weights, stage_state))
        self._tidy()

    def log_interim(self, position: Position, played: Played) -> dict[str, Any]:
        records = _records(played)
        row = {"stage": position.stage, "step": position.step, "checkpoint": position.name, "decoding": played.decoding}
        row |= episode_metrics(played.episodes) | result(records) | ranking(records)
        self.folder.log_interim(row)
        return row

    def close_stage(
        self,
        plan: Plan,
        position: Position | None,
        held_out: Mapping[str, Played],
        seconds: float,
        held_out_loss: float | None = None,
    ) -> None:
        """`held_out` has each evaluation mode, the exported model's under "". They took `seconds`.

        A run with nothing to play has a `held_out_loss` instead.
        """
        seconds += position.seconds if position else 0.0
        steps = position.step if position else 0
        entry: dict[str, Any] = {"name": plan.name, "kind": plan.kind, "steps": steps, "seconds": seconds}
        entry |= {"reward": None, "solved": None, "gain": None, "checkpoint": position and position.name}
        entry |= {"one_task": True} if self._one_task else {}
        entry |= {} if held_out_loss is None else {"held_out_loss": held_out_loss}
        if held_out:
            records = {mode: _records(played) for mode, played in held_out.items()}
            require_a_score([record for own in records.values() for record in own])
            results = {mode: self._result(plan.name, mode, played, records[mode]) for mode, played in held_out.items()}
            entry |= results.pop("") | ranking(records[""]) | ({"also": results} if results else {})
        self._stages.append(entry)
        self._count_unsolved()
        self.folder.write_stages(self._stages)
        self.observer.finished(entry)
        self._tidy()

    def _result(self, stage: str, mode: str, played: Played, records: Sequence[Record]) -> Result:
        """Store the episodes, and compare them with those that earlier stages played in the same mode."""
        file = self.folder.write_evaluation(stage, records, f"{mode}.eval" if mode else "eval")
        alike = {each["name"]: played_as(each, played.decoding) for each in self._stages}
        earlier = {name: self._heads(found) if found else [] for name, found in alike.items()}
        about = {"decoding": played.decoding, "episodes_file": file}
        return about | episode_metrics(played.episodes) | stage_result(records, earlier)

    def _count_unsolved(self) -> None:
        """Some environments set `solved` only once a task is. When one has, a result that lacks it solved nothing."""
        results = [found for stage in self._stages for found in (stage, *stage.get("also", {}).values())]
        if any(found["solved"] for found in results):
            for found in (found for found in results if found["reward"] and not found["solved"]):
                records = [head | {"solved": head["solved"] or False} for head in self._heads(found)]
                kept = {key: found[key] for key in ("gain", "overall") if key in found}
                found |= stage_result(records, {}) | kept if records else {}

    def _heads(self, result: Result) -> list[Record]:
        return [head for _, head in read_heads(self.folder.file_of(result))]

    def _tidy(self) -> None:
        """Drop old checkpoints and bring the copy up to date. A copy that fails does not stop the run."""
        self.folder.prune(self._settings.keep)
        if self._settings.copy_to:
            copy = RunFolder(user_path(self._settings.copy_to))
            try:
                if copy.is_ahead_of(self.folder):
                    self.observer.terminal.warn_once(copy.path, f"{copy.path} is ahead of this run, and is left alone.")
                elif copy.path.resolve() != self.folder.path.resolve():
                    self.folder.copy_to(copy)
                    copy.prune(self._settings.keep)
            except (OSError, InputError) as error:
                warning = f"Warning: the checkpoint was not copied to {copy.path}: {error}"
                self.observer.terminal.note(warning, style="yellow")


def _records(played: Played) -> list[Record]:
    return [record_of(episode, played.by) for episode in played.episodes]
