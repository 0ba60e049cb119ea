"""A run in progress: each stage is trained, checkpointed and evaluated, from wherever the folder left off."""

from dataclasses import replace
from time import perf_counter
from typing import Any

from drillyard.agent import Agent
from drillyard.errors import RunError
from drillyard.evaluation.held_out import choose_plays, difference, result
from drillyard.preflight import Inputs
from drillyard.report.diagnosis import step_warnings
from drillyard.report.html import write_report
from drillyard.report.terminal import Terminal
from drillyard.report.wording import stage_line, step_line
from drillyard.rollout import Rollout
from drillyard.runs.checkpoints import Position
from drillyard.runs.folder import RunFolder
from drillyard.runs.records import figures, record_of
from drillyard.stages import Plan, plan_stages
from drillyard.training.checkpoint import read_stage_state, read_weights, write_tensors
from drillyard.training.interrupts import Interrupts
from drillyard.training.stage import Batch, Stage


class TrainingRun:
    def __init__(self, agent: Agent, inputs: Inputs, folder: RunFolder, terminal: Terminal) -> None:
        self._agent = agent
        self._recipe = agent.recipe
        self._source = inputs.source
        self._plans = plan_stages(agent, inputs)
        self._folder = folder
        self._terminal = terminal
        self._interrupts = Interrupts()

    def finish(self) -> None:
        latest = self._folder.checkpoints.latest()
        self._folder.rewind_logs(latest[0].logs if latest else {})
        stages = self._folder.stages()
        if latest:
            self._agent.model.restore(read_weights(latest[1]))
            self._terminal.note(f"Resuming after step {latest[0].step} of {latest[0].stage}.")
            # Stages past the checkpoint, if it is an older one, are done again.
            stages = stages[: latest[0].index + (latest[0].step == self._plans[latest[0].index].steps)]
        else:
            stages = [stage for stage in stages if stage["kind"] == "baseline"]
        with self._interrupts:
            for index, plan in list(enumerate(self._plans))[len(stages) :]:
                position = self._train(index, plan)
                stages.append(self._evaluate(plan, position, stages[-1]["name"] if stages else None))
                self._folder.write_stages(stages)
                self._terminal.note(stage_line(stages[-1]))
                write_report(self._folder)

    def _train(self, index: int, plan: Plan) -> Position | None:
        if plan.begin is None:
            return None
        stage = plan.begin()
        position = Position(index=index, stage=plan.name, step=0, seconds=0.0, logs={})
        if (latest := self._folder.checkpoints.latest()) and latest[0].index == index:
            position = latest[0]
            stage.restore(read_stage_state(latest[1]))
        torn = False  # The weights have moved past `position`.
        try:
            with self._terminal.progress(plan.name, plan.steps, position.step) as advance:
                for step in range(position.step + 1, plan.steps + 1):
                    started = perf_counter()
                    batch = stage.gather(step)
                    self._agent.sampler.release()
                    with self._interrupts.held():
                        torn = True
                        metrics = self._learn(plan, stage, step, batch, started)
                        position = replace(position, step=step, seconds=position.seconds + metrics["seconds"])
                        torn = False
                        if step % self._recipe.checkpoint.every == 0 or step == plan.steps:
                            self._save(stage, position)
                    advance(step_line(metrics))
        except (KeyboardInterrupt, RunError):
            if position.step and not torn:
                with self._interrupts.held():
                    self._save(stage, position)
                self._terminal.note(
                    f"Saved after step {position.step} of {plan.name}. The same command goes on from there."
                )
            raise
        return position

    def _learn(self, plan: Plan, stage: Stage, step: int, batch: Batch, started: float) -> dict[str, Any]:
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
        self._folder.log_step(metrics, records)
        for topic, warning in step_warnings(metrics).items():
            self._terminal.warn_once((plan.name, topic), warning)
        return metrics

    def _save(self, stage: Stage, position: Position) -> None:
        checkpoints = self._folder.checkpoints
        checkpoints.add(
            replace(position, logs=self._folder.log_sizes()),
            lambda folder: write_tensors(folder, self._agent.model.snapshot(), stage.state()),
        )
        evaluated = [stage for stage in self._folder.stages() if stage["checkpoint"] and stage["reward"]]
        best = sorted(evaluated, key=lambda stage: stage["reward"]["mean"])[-1:]
        checkpoints.prune(self._recipe.checkpoint.keep, spare=[stage["checkpoint"] for stage in best])

    def _evaluate(self, plan: Plan, position: Position | None, previous: str | None) -> dict[str, Any]:
        recipe, seconds = self._recipe, position.seconds if position else 0.0
        entry: dict[str, Any] = {"name": plan.name, "kind": plan.kind, "steps": plan.steps, "seconds": seconds}
        entry |= {"reward": None, "solved": None, "gain": None, "checkpoint": position and position.name}
        if not recipe.eval.episodes:
            return entry
        started = perf_counter()
        plays = choose_plays(self._source.tasks("eval"), recipe.eval.episodes, recipe.seed)
        rollout = Rollout(
            make_env=self._source.make_env,
            policy=self._agent.held_out_policy(),
            max_turns=recipe.grpo.max_turns,
            concurrency=recipe.concurrency,
        )
        with self._terminal.progress(f"evaluating {plan.name}", len(plays)) as advance:
            episodes = rollout.episodes(plays, lambda _: advance(""))
        self._agent.sampler.release()
        records = [record_of(episode) for episode in episodes]
        self._folder.write_evaluation(plan.name, records)
        gain = difference(list(self._folder.episodes(previous, "eval")), records) if previous else None
        seconds += perf_counter() - started
        return entry | figures(episodes) | result(records) | {"gain": gain, "seconds": seconds}
