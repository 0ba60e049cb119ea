"""From what the user calls a policy to a rollout of it. Only a model loads torch."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from drillyard.errors import InputError, suggest
from drillyard.policies.completions import REQUESTS_AT_ONCE, Completions
from drillyard.policies.endpoint import EndpointPolicy, is_endpoint
from drillyard.policies.scripted import SCRIPTED, ScriptedPolicy
from drillyard.recipe import Recipe, stored_recipe
from drillyard.report.terminal import Terminal
from drillyard.rollout import Rollout
from drillyard.runs.folder import RunFolder
from drillyard.sources import Source
from drillyard.training.settings import GrpoSettings


def check_policy(name: str, source: Source) -> Recipe | None:
    """Refuse a policy that cannot play, before any other has spent time. Return its recipe if it is a run."""
    if name in SCRIPTED:
        ScriptedPolicy(name).check(source.probe)
    elif is_endpoint(name):
        Completions(name)
    elif (run := _run(name)).exists():
        recipe = stored_recipe(run)
        if _differs_in_arguments(recipe, source):
            Terminal().note(
                f"{name} was evaluated with the env_args {recipe.env_args}, and now plays with "
                f"{dict(source.arguments)}. To play the same tasks, give the run's with -e."
            )
        return recipe
    else:
        from drillyard.model.load import load_tokenizer

        try:
            load_tokenizer(name)
        except InputError as error:
            hint = "" if "/" in name else f" Or a scripted player? {suggest(name, SCRIPTED)}"
            raise InputError(f"{error}{hint}") from error
    return None


def rollout_for(
    name: str, source: Source, terminal: Terminal, *, like: Recipe | None = None, temperature: float | None = None
) -> Rollout:
    """A model that is not a run takes its limits, grammar and chat settings from `like`, or else has no grammar."""
    if name in SCRIPTED:
        return Rollout(make_env=source.make_env, policy=ScriptedPolicy(name))
    if is_endpoint(name):
        return _endpoint_rollout(name, source, like, temperature)
    from drillyard.agent import Agent

    if (run := _run(name)).exists():
        agent = Agent.from_run(run)
    else:
        recipe = Recipe(model=name, env=source.name, grpo=GrpoSettings(grammar=False))
        if like is not None:
            shared = ["warmup", "grpo", "eval", "chat_template_kwargs", "tool_format"]
            shared += ["chat_template"] if Path(like.model).resolve() == Path(name).resolve() else []
            recipe = recipe.model_copy(update={key: getattr(like, key) for key in shared})
        agent = Agent.load(recipe, trainable=False)
    for note in agent.notes():
        terminal.note(note)
    settings = agent.recipe.grpo
    policy = agent.held_out_policy() if temperature is None else agent.policy(settings, temperature)
    return Rollout(make_env=source.make_env, policy=policy, max_turns=settings.max_turns)


def _endpoint_rollout(url: str, source: Source, like: Recipe | None, temperature: float | None) -> Rollout:
    """With no run to be like, only the server limits a turn: a recipe's default would cut most reasoning short."""
    if temperature is None and like is not None:
        temperature = like.grpo.temperature if like.eval.temperature is None else like.eval.temperature
    policy = EndpointPolicy(
        server=Completions(url),
        temperature=1.0 if temperature is None else temperature,
        max_turn_tokens=like.grpo.max_turn_tokens if like else None,
    )
    max_turns = like.grpo.max_turns if like else None
    # No more episodes than requests, so that a served environment's sessions do not sit idle in the queue.
    return Rollout(make_env=source.make_env, policy=policy, max_turns=max_turns, concurrency=REQUESTS_AT_ONCE)


def _differs_in_arguments(recipe: Recipe, source: Source) -> bool:
    """Whether this is the run's environment with other arguments. A run may have made its paths absolute."""

    def whole(value: Any) -> Any:
        return os.path.realpath(value) if isinstance(value, str) and value.isprintable() else value

    def spelled(arguments: Mapping[str, Any]) -> dict[str, Any]:
        return {key: whole(value) for key, value in arguments.items()}

    env = str(recipe.env)
    same = whole(env) == whole(source.name) or env.endswith(f":{source.name}")
    return same and spelled(recipe.env_args) != spelled(source.arguments)


def _run(name: str) -> RunFolder:
    return RunFolder(Path(name).expanduser())
