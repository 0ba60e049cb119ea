"""What comes before a run's first step, in order: the checks, the teacher, the starting weights and the model."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from drillyard.core.errors import InputError
from drillyard.core.textfile import read_text, user_path
from drillyard.engine.cluster import Cluster, join_cluster
from drillyard.envs.base import defines
from drillyard.pipeline import defaults
from drillyard.pipeline.load import load_recipe
from drillyard.pipeline.parts import resolve
from drillyard.pipeline.preflight import Inputs, check_inputs
from drillyard.pipeline.recipe import Recipe
from drillyard.pipeline.resuming import check_folder, check_folders, choices_of
from drillyard.pipeline.searching import searched
from drillyard.report.observer import Callback, Observer
from drillyard.report.terminal import Terminal
from drillyard.rollout.scripted import ScriptedPolicy
from drillyard.runs.files import new_folder
from drillyard.runs.folder import RunFolder
from drillyard.training.settings import SEARCH

if TYPE_CHECKING:
    from drillyard.engine.agent import Agent


@dataclass(frozen=True, kw_only=True)
class Setup:
    """Only the main process has an `observer`. `model_object` is the user's own loaded model, if they gave one."""

    recipe: Recipe
    inputs: Inputs
    folder: RunFolder
    cluster: Cluster
    observer: Observer | None
    model_object: Any


def checked_setup(
    source: str | os.PathLike[str] | Mapping[str, Any] | None,
    overrides: Mapping[str, Any],
    out: str | os.PathLike[str] | None,
    callbacks: Sequence[Callback] = (),
) -> Setup:
    """Refuse bad input, before a model is loaded or a file is written."""
    name = Path(source).stem if isinstance(source, str | os.PathLike) else "run"
    folder = RunFolder(Path("runs", name) if out is None else user_path(out))
    given = overrides.get("model", source.get("model") if isinstance(source, Mapping) else None)
    loaded = given if hasattr(given, "save_pretrained") and hasattr(given, "config") else None
    if loaded is not None:
        if not loaded.config.name_or_path:
            raise InputError("The model was not loaded from a name or folder, so it has no tokenizer. Save both first.")
        overrides = {**overrides, "model": loaded.config.name_or_path}
    source, notes = {} if source is None else source, list[str]()
    asked = load_recipe(source, overrides, folder, notes.append)
    if loaded is not None:
        from drillyard.pipeline.model_object import settings_of  # It loads torch.

        asked = load_recipe(source, {**overrides, **settings_of(loaded, asked)}, folder)
    cluster = join_cluster(asked.compute.device)
    recipe = defaults.with_schedule(defaults.with_choices(asked, cluster.on_main(lambda: choices_of(folder, asked))))
    if not (recipe.stages() or recipe.eval.episodes):
        raise InputError("The recipe has nothing to do: warmup.steps, grpo.steps and eval.episodes are all 0.")
    cluster.on_main(lambda: check_folders(folder, asked))
    observer = Observer(folder, recipe.report_to, callbacks) if cluster.rank == 0 else None
    inputs = check_inputs(recipe, folder)
    recipe = defaults.with_epochs(recipe, asked, inputs.size)
    inputs.provenance.add_chosen(defaults.open_keys(asked))
    for note in notes if observer else ():
        Terminal().warn_once(note, note)
    return Setup(recipe=recipe, inputs=inputs, folder=folder, cluster=cluster, observer=observer, model_object=loaded)


def with_teacher(setup: Setup) -> Setup:
    """This is where search runs."""
    recipe, inputs = setup.recipe, setup.inputs
    if inputs.source is None or inputs.teacher or recipe.warmup.data or not recipe.warmup.steps:
        return setup
    members = inputs.source.members(trained=True).values()
    recipe = defaults.with_teacher(recipe, has_oracle=all(defines(member.probe, "oracle") for member in members))
    if recipe.warmup.teacher != SEARCH:
        return replace(setup, recipe=recipe, inputs=replace(inputs, teacher=ScriptedPolicy(recipe.warmup.teacher)))
    rows = setup.cluster.on_main(lambda: searched(recipe, inputs, setup.folder, Terminal()))
    recipe = recipe if rows else defaults.with_choices(recipe, defaults.NO_WARMUP)
    return replace(setup, recipe=recipe, inputs=inputs.with_found(rows))


def keep_start(setup: Setup, folder: RunFolder) -> bool:
    """Begin `folder` with a merged copy of a model that may not last: an object, a run or an adapter. Say if it is."""
    from drillyard.pipeline.starting_model import start_writer  # It loads torch.

    if Path(setup.recipe.model).resolve() == setup.folder.path.resolve():
        raise InputError(f"A run cannot start from its own folder, {setup.folder.path}. Give another --out.")
    if (write := start_writer(setup.recipe, setup.model_object)) is None:
        return False
    create_folder(folder, setup.recipe)
    with new_folder(folder.start) as start:
        write(start)
    return True


def create_folder(folder: RunFolder, recipe: Recipe) -> None:
    folder.create(recipe.to_toml(), read_text(Path(recipe.chat_template)) if recipe.chat_template else None)


@contextmanager
def loaded_agent(setup: Setup, stored: RunFolder | None) -> "Iterator[tuple[Agent, Recipe]]":
    """The model, and the recipe with every choice made. `stored` may hold its starting weights and its template."""
    from drillyard.engine.agent import Agent
    from drillyard.pipeline.model_object import continue_adapter

    recipe, has_tools = setup.recipe, setup.inputs.has_tools
    agent = Agent.load(resolve(recipe, stored).agent, setup.cluster)
    try:
        if stored:
            continue_adapter(agent.model, stored.start)
        setup.cluster.on_main(lambda: check_folder(setup.folder, recipe))  # Loading may have fetched a new revision.
        recipe = defaults.settled(
            recipe, has_tools=has_tools, why_no_grammar=agent.no_grammar, tool_format=agent.chat.tool_format
        )
        if setup.observer:
            for note in (*agent.notes(tools=has_tools), defaults.described(recipe, has_tools=has_tools)):
                setup.observer.terminal.note(note)
        yield agent, recipe
    finally:
        agent.sampler.release()
