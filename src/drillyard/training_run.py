"""A run in progress: each stage is trained, checkpointed and evaluated, from wherever the folder left off.

Every process of a run goes through this loop. Only the main one has a scribe.
"""

from dataclasses import replace
from time import perf_counter
from typing import Any

from drillyard.agent import Agent
from drillyard.episode import Episode
from drillyard.errors import RunError
from drillyard.evaluation.held_out import choose_plays
from drillyard.policies.model import ModelPolicy
from drillyard.preflight import Inputs
from drillyard.report.wording import WAYS
from drillyard.runs.checkpoints import Position
from drillyard.runs.records import Record, figures, record_of
from drillyard.samplers.base import Sampling
from drillyard.scribe import Resumed, Scribe
from drillyard.stages import Plan, plan_stages, shared_rollout
from drillyard.training.interrupts import Interrupts
from drillyard.training.stage import Batch, Stage


class TrainingRun:
    def __init__(self, agent: Agent, inputs: Inputs, scribe: Scribe | None) -> None:
        self._agent = agent
        self._recipe = agent.recipe
        self._source, self._has_tools = inputs.source, inputs.has_tools
        self._trainer_states = [source.trainer_state for source in (inputs.source, *inputs.phase_sources.values())]
        self._plans = plan_stages(agent, inputs)
        self._scribe = scribe
        self._interrupts = Interrupts()
        self._resumed = Resumed(finished=0)

    def finish(self) -> None:
        model, scribe = self._agent.model, self._scribe
        self._resumed = model.cluster.on_main(lambda: scribe.resume(self._plans) if scribe else self._resumed)
        if self._resumed.position:
            model.restore(self._resumed.weights)
        with self._interrupts:
            for index, plan in list(enumerate(self._plans))[self._resumed.finished :]:
                position = self._train(index, plan)
                started = perf_counter()
                policies = self._held_out_policies(plan) if self._recipe.eval.episodes else {}
                played = {way: self._play_held_out(policy, plan.name, way=way) for way, policy in policies.items()}
                if scribe:
                    scribe.close_stage(plan, position, played, perf_counter() - started)

    def _train(self, index: int, plan: Plan) -> Position | None:
        if plan.begin is None:
            return None
        stage, scribe = plan.begin(), self._scribe
        position, evaluated = self._take_up(stage, Position(index=index, stage=plan.name, step=0, seconds=0.0, logs={}))
        self._count_steps(position)
        torn = False  # The weights have moved past `position`.
        if scribe:
            scribe.observer.training(plan.name, plan.steps, position.step)
        try:
            for step in range(position.step + 1, plan.steps + 1):
                if not evaluated:
                    self._look_in(stage, position)
                started, evaluated = perf_counter(), False
                batch = stage.gather(step)
                self._agent.sampler.release()
                with self._interrupts.held():
                    torn = True
                    metrics, records = self._learn(plan, stage, step, batch, started)
                    position = replace(position, step=step, seconds=position.seconds + metrics["seconds"])
                    self._count_steps(position)
                    torn = False
                    if step % self._recipe.checkpoint.every == 0 or step == plan.steps:
                        self._save(stage, position)
                if scribe:
                    scribe.observer.stepped(metrics, records)
        except (KeyboardInterrupt, RunError):
            # Joining sliced weights needs every process, and some may be gone.
            if scribe and position.step and not torn and not self._agent.model.trains_slices():
                with self._interrupts.held():
                    self._save(stage, position)
                saved = f"Saved after step {position.step} of {plan.name}. The same command resumes."
                scribe.observer.terminal.note(saved)
            raise
        return position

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
        played = figures(batch.episodes)
        if plan.kind == "warmup":  # These episodes are the teacher's, not the model's.
            played = {key: played[key] for key in ("errors", "commonest_error")} | {"teacher_reward": played["reward"]}
        metrics |= {"sampling_seconds": gathered - started, **played, **batch.metrics, **learned}
        records = [
            {"step": step, "group": number} | record_of(episode)
            for number, group in enumerate(batch.groups)
            for episode in group.episodes
        ]
        if self._scribe:
            self._scribe.folder.log_step(metrics, records)
        return metrics, records

    def _save(self, stage: Stage, position: Position) -> None:
        if self._scribe or self._agent.model.trains_slices():
            weights, state = self._agent.model.snapshot(), stage.state()
            if self._scribe:
                self._scribe.save(position, weights, state)

    def _look_in(self, stage: Stage, position: Position) -> None:
        """Evaluate in mid-stage, if it is due."""
        settings, scribe = self._recipe.eval, self._scribe
        if settings.episodes and settings.every and position.step and position.step % settings.every == 0:
            episodes = self._play_held_out(self._agent.held_out_policy(), position.stage, position.step)
            with self._interrupts.held():
                row = scribe.log_interim(position, episodes) if scribe else {}
                self._save(stage, position)
            if scribe:
                scribe.observer.looked_in(row)

    def _held_out_policies(self, plan: Plan) -> dict[str, ModelPolicy]:
        """The recipe's own way of playing, under no name, then those in which the model may be put to use."""
        policy = self._agent.held_out_policy()
        policies = {"": policy}
        if policy.sampling.temperature:
            policies["greedy"] = replace(policy, sampling=Sampling(temperature=0.0))
        if policy.grammars and self._has_tools and plan.begin:
            policies["no_grammar"] = replace(policy, grammars=None)
        return policies

    def _play_held_out(self, policy: ModelPolicy, stage: str, step: int | None = None, way: str = "") -> list[Episode]:
        agent, recipe = self._agent, self._recipe
        plays = choose_plays(self._source.tasks("eval"), recipe.eval.episodes, recipe.seed)
        rollout = shared_rollout(agent, self._source, policy, recipe.grpo.max_turns)
        if self._scribe:
            own = len(plays[:: agent.model.cluster.size])
            self._scribe.observer.evaluating(f"{stage}, {WAYS[way]}" if way else stage, step, own, recipe.concurrency)
        episodes = rollout.episodes(plays, self._scribe.observer.played if self._scribe else lambda _: None)
        agent.sampler.release()
        return episodes
