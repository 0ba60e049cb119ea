"""A run in progress: each stage is trained, checkpointed and evaluated, from wherever the folder left off.

Every process of a run goes through this loop. Only the main one has a recorder.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from time import perf_counter
from typing import Any

from drillyard.core.errors import RunError
from drillyard.engine.agent import Agent
from drillyard.engine.model.memory import free_unused
from drillyard.evaluation.held_out import Played
from drillyard.pipeline.builders import Context
from drillyard.pipeline.estimate import estimate, estimate_text
from drillyard.pipeline.parts import Parts
from drillyard.pipeline.peak_memory import peak_gib
from drillyard.pipeline.preflight import Inputs
from drillyard.pipeline.recorder import Resumed, RunRecorder
from drillyard.pipeline.stages import Plan, held_out_loss, plan_stages
from drillyard.runs.checkpoints import Position
from drillyard.runs.records import Record, episode_metrics, record_of
from drillyard.training.interrupts import Interrupts
from drillyard.training.mastery import mastered_share
from drillyard.training.stage import Batch, Stage
from drillyard.training.warmup import rendered

_NO_GRADIENT = {
    "warmup": "no demonstration that was drawn had a token to train on",
    "distill": "the student already predicts what the teacher does, or no episode was scored",
    "grpo": "in every group the episodes had the same reward, or none was scored",
    "dpo": "no pair had two different replies, or in every group the episodes had the same reward",
}


class StageLoop:
    def __init__(
        self, agent: Agent, parts: Parts, inputs: Inputs, recorder: RunRecorder | None, save_every: int
    ) -> None:
        self._agent = agent
        self._save_every = save_every
        sources = filter(None, (inputs.source, *inputs.phase_sources.values()))
        self._trainer_states = [member.trainer_state for source in sources for member in source.members().values()]
        self._parts, self._context = parts, Context(agent=agent, parts=parts, inputs=inputs)
        self._plans, self._held_out = plan_stages(agent, parts, inputs)
        for state in self._trainer_states:
            state.max_steps = sum(plan.steps for plan in self._plans if plan.kind == "grpo")
        self._held_out_loss = held_out_loss(agent, parts, inputs)
        self._hold_out, self._provenance = inputs.hold_out, inputs.provenance
        self._recorder = recorder
        self._interrupts = Interrupts()
        self._resumed = Resumed(finished=0)

    def estimate(self) -> str:
        """Of the time and memory that `finish` will take. The run's results are the same with it as without."""
        return estimate_text(estimate(self._context, self._plans, self._held_out))

    def finish(self) -> None:
        model, recorder = self._agent.model, self._recorder
        self._resumed = model.cluster.on_main(lambda: recorder.resume(self._plans) if recorder else self._resumed)
        if self._resumed.position:
            model.restore(self._resumed.weights)
        with self._interrupts:
            for index in range(self._resumed.finished, len(self._plans)):
                position = self._train(index, self._plans[index])
                plan = self._plans[index] = replace(self._plans[index], begin=None)  # It holds any teacher.
                if plan.kind in ("warmup", "distill"):
                    free_unused(model.device)
                started = perf_counter()
                played = self._evaluate(plan.name)
                model.kept_graphs = None  # The next stage may have a teacher to load, or sample nothing.
                loss = self._held_out_loss() if self._held_out_loss else None
                if recorder:
                    self._provenance.forget_outputs(recorder.folder)
                    recorder.close_stage(plan, position, played, perf_counter() - started, loss)
                    for note in _stage_notes(plan, recorder.folder.metrics()):
                        recorder.observer.terminal.warn_once(note, note)

    def _train(self, index: int, plan: Plan) -> Position | None:
        if plan.begin is None:
            return None
        stage, recorder = plan.begin(), self._recorder
        position, evaluated = self._take_up(stage, Position(index=index, stage=plan.name, step=0, seconds=0.0, logs={}))
        self._count_steps(position)
        torn = False  # The weights have moved past `position`.
        if recorder:
            recorder.observer.training(plan.name, plan.steps, position.step)
        try:
            ended = self._ends_after(plan, position.step)
            while not ended:
                step = position.step + 1
                if not evaluated:
                    self._evaluate_interim(stage, position)
                started, evaluated = perf_counter(), False
                batch = stage.gather(step)
                self._agent.sampler.release()
                with self._interrupts.held():
                    torn = True
                    metrics, records = self._learn(plan, stage, step, batch, started)
                    position = replace(position, step=step, seconds=position.seconds + metrics["seconds"])
                    self._count_steps(position)
                    torn = False
                    if (ended := self._ends_after(plan, step)) or step % self._save_every == 0:
                        self._save(stage, position)
                if recorder:
                    recorder.observer.stepped(metrics, records)
        except (KeyboardInterrupt, RunError):
            # Joining sliced weights needs every process, and some may be gone.
            if recorder and position.step and not torn and not self._agent.model.trains_slices():
                with self._interrupts.held():
                    self._save(stage, position)
                saved = f"Saved after step {position.step} of {plan.name}. The same command resumes."
                recorder.observer.terminal.note(saved)
            raise
        if recorder and position.step < plan.steps:
            recorder.observer.terminal.note(f"{plan.name} ends after step {position.step}: nothing is left to learn.")
        return position

    def _ends_after(self, plan: Plan, step: int) -> bool:
        metrics = self._recorder.folder.metrics if self._recorder else list
        ask = partial(plan.ends_after, step, metrics)
        return self._agent.model.cluster.on_main(ask) if plan.stop_early else ask()

    def _take_up(self, stage: Stage, start: Position) -> tuple[Position, bool]:
        """Where the stage goes on from, and whether it has been evaluated there. The checkpoint is then let go."""
        resumed, self._resumed = self._resumed, Resumed(finished=self._resumed.finished)
        if resumed.position is None or resumed.position.index != start.index:
            return start, False
        if resumed.stage_state:
            stage.restore(resumed.stage_state)
        return resumed.position, resumed.evaluated

    def _count_steps(self, position: Position) -> None:
        """Tell reward functions, in TRL's `trainer_state`, how many GRPO steps have been taken."""
        taken = [*(plan.steps for plan in self._plans[: position.index]), position.step]
        for state in self._trainer_states:
            state.global_step = sum(n for n, plan in zip(taken, self._plans, strict=False) if plan.kind == "grpo")

    def _learn(
        self, plan: Plan, stage: Stage, step: int, batch: Batch, started: float
    ) -> tuple[dict[str, Any], list[Record]]:
        gathered = perf_counter()
        learned = stage.learn(step, batch)
        metrics = {"stage": plan.name, "kind": plan.kind, "step": step, "seconds": perf_counter() - started}
        played = episode_metrics(batch.episodes)
        if plan.kind == "warmup":  # These episodes are the teacher's, not the model's.
            played = {key: played[key] for key in ("errors", "commonest_error")} | {"teacher_reward": played["reward"]}
        metrics |= {"sampling_seconds": gathered - started, **played, **batch.metrics, **learned}
        if plan.kind == "grpo":
            metrics["mastered_groups"] = mastered_share(batch.groups)
        model = self._agent.model
        metrics |= {"peak_gib": peak_gib(model.device), "backend": model.backend.describe(model)}
        if self._hold_out:
            metrics |= self._hold_out.take_metrics()
        if self._held_out_loss and (every := self._parts.evaluation.every) and step % every == 0:
            metrics["held_out_loss"] = self._held_out_loss()
        records = [
            {"step": step, "group": number} | record_of(episode)
            for number, group in enumerate(batch.groups)
            for episode in group.episodes
        ]
        if self._recorder and plan.kind == "warmup" and batch.samples and not self._recorder.folder.rendered():
            self._recorder.folder.write_rendered(rendered(batch.samples[0], self._agent.tokenizer))
        if self._recorder:
            self._recorder.folder.log_step(metrics, records)
        return metrics, records

    def _save(self, stage: Stage, position: Position) -> None:
        if self._recorder or self._agent.model.trains_slices():
            weights, state = self._agent.model.snapshot(), stage.state()
            if self._recorder:
                self._provenance.forget_outputs(self._recorder.folder)
                self._recorder.save(position, weights, state)

    def _evaluate_interim(self, stage: Stage, position: Position) -> None:
        every, recorder = self._parts.evaluation.every if self._held_out else 0, self._recorder
        if every and position.step and position.step % every == 0:
            played = self._evaluate(position.stage, position.step)[""]
            with self._interrupts.held():
                row = recorder.log_interim(position, played) if recorder else {}
                self._save(stage, position)
            if recorder:
                recorder.observer.evaluated_interim(row)

    def _evaluate(self, stage: str, step: int | None = None) -> dict[str, Played]:
        """The held-out episodes of each evaluation mode. In mid-stage and before a warm-up, only the exported model's.

        The other modes show what GRPO starts from, and a model that is yet to be warmed up rambles for minutes.
        """
        if (held_out := self._held_out) is None:
            return {}
        observer, played = self._recorder.observer if self._recorder else None, {}
        before_warmup = stage == "baseline" and "warmup" in self._parts.stages
        for mode in [""] if step is not None or before_warmup else held_out.modes():
            if observer:
                own = len(range(0, len(held_out), self._agent.model.cluster.size))
                observer.evaluating(stage, step, own, self._parts.concurrency, mode)
            played[mode] = held_out.play(mode, observer.played if observer else lambda _: None)
            self._agent.sampler.release()
        return played


def _stage_notes(plan: Plan, metrics: Sequence[Mapping[str, Any]]) -> Iterator[str]:
    steps = [row for row in metrics if row["stage"] == plan.name]
    if count := sum(row.get("repeated_held_out", 0) for row in steps):
        yield f"{plan.name}: {count:,} tasks that were drawn repeat a held-out task, and others took their place."
    if steps and all(row["skipped_update"] or not row["grad_norm"] for row in steps):
        why = "no gradient was finite" if any(row["skipped_update"] for row in steps) else _NO_GRADIENT[plan.kind]
        yield f"{plan.name} learned nothing: {why}."
