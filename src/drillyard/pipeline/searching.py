"""Search as a run's teacher: which tasks it gets, its budget, and what is said and kept of it."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from time import monotonic
from typing import Any

from drillyard.core.episode import Episode, MixedTask, Task
from drillyard.core.images import MARK
from drillyard.core.seeds import derive
from drillyard.evaluation.audit.probes import Watching
from drillyard.evaluation.audit.survey import play
from drillyard.interop.openenv.client.base import RemoteEnv
from drillyard.interop.sources import Source
from drillyard.pipeline.preflight import Inputs
from drillyard.pipeline.provenance import has_begun
from drillyard.pipeline.recipe import Recipe
from drillyard.report.terminal import Terminal
from drillyard.rollout.search.teacher import Found, search
from drillyard.rollout.search.trials import OutOfEpisodes
from drillyard.runs.folder import RunFolder
from drillyard.training.draws import draw_tasks

Row = dict[str, Any]

# Where episodes queue for a server's few sessions, the default budget would last a quarter of an hour.
_QUEUEING_SECONDS = 20


def searched(recipe: Recipe, inputs: Inputs, run: RunFolder, terminal: Terminal) -> list[Row]:
    """Demonstrations as rows of `warmup.data`. A run that has begun has its own already."""
    assert inputs.source is not None
    if has_begun(run) and run.demonstrations_file.exists():
        _show_images_again(inputs.source, rows := run.demonstrations())
        return rows
    seed, warmup, rows = derive(recipe.seed, "search"), recipe.warmup, []
    drawn = draw_tasks(inputs.source.tasks("train"), 0, warmup.steps * warmup.episodes_per_step, seed)
    drawn = inputs.hold_out.screened(inputs.source, drawn, seed) if inputs.hold_out else drawn
    for name, member in inputs.source.members(trained=True).items():
        tasks = {_own(task): task for task in drawn if not isinstance(task, MixedTask) or task.env == name}
        own = recipe.members().get(name, recipe)
        found = _search(own, member, list(tasks), len(tasks) / len(drawn), inputs, terminal)
        terminal.note(f"{name}: " * bool(name) + _outcome(found, len(tasks)))
        rows += [row for episode in found.demonstrations for row in _rows(episode, tasks[episode.task])]
    return rows


def _search(
    recipe: Recipe, source: Source, tasks: Sequence[Task], share: float, inputs: Inputs, terminal: Terminal
) -> Found:
    """`share` is this environment's part of the training."""
    if not (inputs.has_tools and tasks):
        return Found(why_none="the environment offers no tools" if tasks else "no task was drawn from it")
    if recipe.has_reward_model():
        return Found(why_none="the reward comes from a model, which search never asks")
    budget = recipe.warmup.search_episodes
    if source.is_costly:
        training = sum(phase.steps * phase.tasks_per_step * phase.group_size for phase in recipe.grpo_phases())
        budget = min(budget, int(training * (share if inputs.source is not source else 1)))
    _check_model(recipe.model)
    terminal.note(f"Searching {source.name} for demonstrations, with no model, in at most {budget:,} episodes.")
    probe, deadline = source.probe, monotonic() + _QUEUEING_SECONDS
    timed = "search_episodes" not in recipe.warmup.model_fields_set

    def is_late() -> bool:
        return timed and isinstance(probe, RemoteEnv) and probe.has_few_sessions and monotonic() > deadline

    def see(episode: Episode) -> None:
        advance(episode)
        if is_late():
            raise OutOfEpisodes

    with terminal.progress("searching (at most)", budget) as advance:
        found = search(
            source.make_env,
            tasks,
            budget=budget,
            seed=derive(recipe.seed, "search"),
            max_turns=recipe.grpo.max_turns,
            concurrency=recipe.concurrency,
            on_episode=see,
        )
    if is_late():
        terminal.note(
            f"Search stopped after {_QUEUEING_SECONDS} s, because the server has few sessions. "
            "Set warmup.search_episodes to search with no time limit."
        )
    return found


def _check_model(name: str) -> None:
    """So that a wrong name is refused at once, and not after the search."""
    from drillyard.engine.model.load import load_tokenizer  # It loads torch.

    if not RunFolder(Path(name)).exists():
        load_tokenizer(name)


def _outcome(found: Found, tasks: int) -> str:
    if not found.demonstrations:
        spent = f" in {found.episodes:,} episodes" * bool(found.episodes)
        return f"Search found nothing to imitate{spent}: {found.why_none}."
    calls = Counter(
        ", ".join(call.name for turn in episode.turns for call in turn.reply.calls) for episode in found.demonstrations
    )
    return (
        f"Search solved {len(found.demonstrations)} of {tasks} tasks in {found.episodes:,} episodes, {found.by_plan} "
        f"of them by a plan that carries over. The commonest calls: {calls.most_common(1)[0][0] or 'none'}."
    )


def _rows(episode: Episode, task: Task) -> Iterator[Row]:
    """One for each of the episode's conversations. The assistant's turns that came with its prompt are not taught."""
    for branch in episode.branches():
        opening = [message | {"weight": 0} if message["role"] == "assistant" else message for message in branch.opening]
        turns = (*branch.turns[:-1], replace(branch.turns[-1], results=()))
        messages = replace(branch, opening=tuple(opening), turns=turns).messages()
        kwargs = {key: value for key, value in task.data.items() if key == "chat_template_kwargs"}
        yield {"task": task.id, "messages": messages, "tools": list(episode.tools), **kwargs}


def _show_images_again(source: Source, rows: Sequence[Row]) -> None:
    """A row only names its images, which this process has once the environment has shown them."""
    ids = {row["task"] for row in rows if any(MARK.search(str(message["content"])) for message in row["messages"])}
    for name, member in source.members(trained=True).items() if ids else ():
        tasks = [task for task in member.tasks("train") if f"{name}/" * bool(name) + task.id in ids]
        play(member, Watching(), tasks)


def _own(task: Task) -> Task:
    return task.own if isinstance(task, MixedTask) else task
