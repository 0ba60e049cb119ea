"""A run in progress: each stage is trained, checkpointed and evaluated, from wherever the folder left off."""

from dataclasses import replace
from time import perf_counter
from typing import Any

from drillyard.agent import Agent
from drillyard.episode import Episode
from drillyard.errors import RunError
from drillyard.evaluation.held_out import choose_plays, difference, result
from drillyard.keeper import Keeper
from drillyard.preflight import Inputs
from drillyard.report.observer import Observer
from drillyard.rollout import Rollout
from drillyard.runs.checkpoints import Position
from drillyard.runs.folder import RunFolder
from drillyard.runs.records import Record, figures, record_of
from drillyard.stages import Plan, plan_stages
from drillyard.training.checkpoint import read_stage_state, read_weights
from drillyard.training.interrupts import Interrupts
from drillyard.training.stage import Batch, Stage


class TrainingRun:
    def __init__(self, agent: Agent, inputs: Inputs, folder: RunFolder, observer: Observer) -> None:
        self._agent = agent
        self._recipe = agent.recipe
        self._source = inputs.source
        self._plans = plan_stages(agent, inputs)
        self._folder = folder
        self._observer = observer
        self._keeper = Keeper(folder, agent.model, agent.recipe.checkpoint, observer.terminal)
        self._interrupts = Interrupts()

    def finish(self) -> None:
        stages = self._resume()
        self._observer.began([plan.name for plan in self._plans], stages)
        with self._interrupts:
            for index, plan in list(enumerate(self._plans))[len(stages) :]:
                position = self._train(index, plan)
                stages.append(self._summarise(plan, position, stages[-1]["name"] if stages else None))
                self._folder.write_stages(stages)
                self._observer.finished(stages[-1])
                self._keeper.tidy()

    def _resume(self) -> list[dict[str, Any]]:
        """Go back to the newest checkpoint, and return the stages that were finished by then."""
        position, path = self._folder.checkpoints.latest() or (None, None)
        stages = self._folder.stages()
        if position is None or path is None:
            self._folder.rewind_logs({})
            return [stage for stage in stages if stage["kind"] == "baseline"]
        self._agent.model.restore(read_weights(path))
        self._folder.rewind_logs(position.logs)
        self._observer.terminal.note(f"Resuming after step {position.step} of {position.stage}.")
        return stages[: position.index + (position.step == self._plans[position.index].steps)]

    def _train(self, index: int, plan: Plan) -> Position | None:
        if plan.begin is None:
            return None
        stage = plan.begin()
        position = Position(index=index, stage=plan.name, step=0, seconds=0.0, logs={})
        if (latest := self._folder.checkpoints.latest()) and latest[0].index == index:
            position = latest[0]
            stage.restore(read_stage_state(latest[1]))
        torn = False  # The weights have moved past `position`.
        self._observer.training(plan.name, plan.steps, position.step)
        try:
            for step in range(position.step + 1, plan.steps + 1):
                self._look_in(stage, position)
                started = perf_counter()
                batch = stage.gather(step)
                self._agent.sampler.release()
                with self._interrupts.held():
                    torn = True
                    metrics, records = self._learn(plan, stage, step, batch, started)
                    position = replace(position, step=step, seconds=position.seconds + metrics["seconds"])
                    torn = False
                    if step % self._recipe.checkpoint.every == 0 or step == plan.steps:
                        self._keeper.save(stage, position)
                self._observer.stepped(metrics, records)
        except (KeyboardInterrupt, RunError):
            if position.step and not torn:
                with self._interrupts.held():
                    self._keeper.save(stage, position)
                saved = f"Saved after step {position.step} of {plan.name}. The same command resumes."
                self._observer.terminal.note(saved)
            raise
        return position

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
        self._folder.log_step(metrics, records)
        return metrics, records

    def _look_in(self, stage: Stage, position: Position) -> None:
        """Evaluate in mid-stage, if it is due and a run before this one has not."""
        settings = self._recipe.eval
        if not (settings.episodes and settings.every and position.step and position.step % settings.every == 0):
            return
        if any(row["checkpoint"] == position.name for row in self._folder.interim()):
            return
        episodes = self._play_held_out(position.stage, position.step)
        row = {"stage": position.stage, "step": position.step, "checkpoint": position.name}
        row |= figures(episodes) | result([record_of(episode) for episode in episodes])
        with self._interrupts.held():
            self._folder.log_interim(row)
            self._keeper.save(stage, position)
        self._observer.looked_in(row)

    def _summarise(self, plan: Plan, position: Position | None, previous: str | None) -> dict[str, Any]:
        seconds = position.seconds if position else 0.0
        entry: dict[str, Any] = {"name": plan.name, "kind": plan.kind, "steps": plan.steps, "seconds": seconds}
        entry |= {"reward": None, "solved": None, "gain": None, "checkpoint": position and position.name}
        if not self._recipe.eval.episodes:
            return entry
        started = perf_counter()
        episodes = self._play_held_out(plan.name)
        records = [record_of(episode) for episode in episodes]
        self._folder.write_evaluation(plan.name, records)
        gain = difference(list(self._folder.episodes(previous, "eval")), records) if previous else None
        seconds += perf_counter() - started
        return entry | figures(episodes) | result(records) | {"gain": gain, "seconds": seconds}

    def _play_held_out(self, stage: str, step: int | None = None) -> list[Episode]:
        recipe = self._recipe
        plays = choose_plays(self._source.tasks("eval"), recipe.eval.episodes, recipe.seed)
        rollout = Rollout(
            make_env=self._source.make_env,
            policy=self._agent.held_out_policy(),
            max_turns=recipe.grpo.max_turns,
            concurrency=recipe.concurrency,
        )
        self._observer.evaluating(stage, step, len(plays), recipe.concurrency)
        episodes = rollout.episodes(plays, self._observer.played)
        self._agent.sampler.release()
        return episodes
