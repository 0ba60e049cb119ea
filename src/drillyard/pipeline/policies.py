"""From what the user calls a policy to a rollout of it. Only a model loads torch."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from drillyard.core.errors import InputError, suggest
from drillyard.core.overrides import env_arguments, merge
from drillyard.core.textfile import user_path
from drillyard.interop.openai import is_endpoint
from drillyard.interop.sources import BUILT_IN, Source, is_url
from drillyard.pipeline.judge_models import add_judges_and_user
from drillyard.pipeline.load import built_in_recipes, load_recipe, stored_recipe
from drillyard.pipeline.parts import resolve
from drillyard.pipeline.provenance import Provenance
from drillyard.pipeline.recipe import Recipe
from drillyard.report.terminal import Terminal
from drillyard.rollout.loop import Rollout
from drillyard.rollout.scripted import SCRIPTED, ScriptedPolicy
from drillyard.runs.folder import RunFolder
from drillyard.training.settings import GrpoSettings

if TYPE_CHECKING:
    from drillyard.engine.agent import Agent


def check_policy(name: str, source: Source) -> Recipe | None:
    """Refuse a policy that cannot play, before any other has spent time. Return its recipe if it is a run."""
    if name in SCRIPTED:
        for member in source.members().values():
            ScriptedPolicy(name).check(member.probe)
    elif is_endpoint(name):
        _endpoint_rollout(name, source, None, 0.0)
    elif (run := _run(name)).exists():
        recipe = stored_recipe(run)
        if differing := _other_arguments(recipe, source):
            Terminal().note(
                f"{name} was evaluated with other env_args ({', '.join(differing)}) than it now plays with. "
                "To play the same tasks, give the run's with -e, or the run as ENV."
            )
        return recipe
    else:
        from drillyard.engine.model.load import load_tokenizer

        try:
            load_tokenizer(name)
        except InputError as error:
            hint = "" if "/" in name else f" Or a scripted player? {suggest(name, SCRIPTED)}"
            raise InputError(f"{error}{hint}") from error
    return None


def rollout_for(
    name: str,
    source: Source,
    terminal: Terminal,
    *,
    like: Recipe | None = None,
    temperature: float | None = None,
    as_trained: bool = False,
) -> Rollout:
    """A model plays as it is exported, or `as_trained` with GRPO's temperature and grammar.

    One that is not a run takes its limits, grammar and chat settings from `like`, or else has no grammar.
    """
    if name in SCRIPTED:
        return Rollout(make_env=source.make_env, policy=ScriptedPolicy(name))
    if is_endpoint(name):
        if temperature is None:
            temperature = like.eval.temperature if like else 0.0
        return _endpoint_rollout(name, source, like.grpo if like else None, temperature)
    agent, recipe = agent_for(name, terminal, like, as_trained=as_trained)
    policy = agent.policy(resolve(recipe, _run(name)).as_trained if as_trained else None)
    if temperature is not None:
        policy = replace(policy, sampling=replace(policy.sampling, temperature=temperature))
    return Rollout(make_env=source.make_env, policy=policy, max_turns=recipe.grpo.max_turns)


def agent_for(
    name: str, terminal: Terminal, like: Recipe | None = None, *, as_trained: bool = False
) -> "tuple[Agent, Recipe]":
    """A run's model or any other, with the recipe that says how it plays."""
    from drillyard.engine.agent import Agent
    from drillyard.pipeline.stored_model import trained_agent

    if (run := _run(name)).exists():
        recipe, agent = stored_recipe(run), trained_agent(run)
    else:
        recipe = Recipe(model=name, env="any", grpo=GrpoSettings(grammar=False))
        if like is not None:
            shared = ["warmup", "grpo", "eval", "chat_template_kwargs"]
            if Path(like.model).resolve() == Path(name).resolve():
                shared += ["chat_template", "tool_format"]
            elif "compact" in like.tool_format:  # Any other may be what `auto` came to, for that model alone.
                shared += ["tool_format"]
            recipe = recipe.model_copy(update={key: getattr(like, key) for key in shared})
        agent = Agent.load(replace(resolve(recipe).agent, lora=None))
    for note in agent.notes(tools=as_trained):  # Those on tools are about the grammar.
        terminal.note(note)
    return agent, recipe


def open_env(
    env: Any, given: Mapping[str, Any] | Sequence[str] | None, solved_at: float | None = None
) -> tuple[Source, Recipe | None]:
    """ENV with its arguments. A recipe or a run folder stands for its own environment, and is returned too."""
    env, arguments = os.fspath(env) if isinstance(env, os.PathLike) else env, env_arguments(given)
    if not isinstance(env, str) or env in BUILT_IN or is_url(env):
        return Source(env, arguments, solved_at=solved_at), None
    if (run := _run(env)).exists():
        recipe = stored_recipe(run)
    elif env.lower().endswith(".toml") or env in built_in_recipes():
        recipe = load_recipe(env)
    else:
        return Source(env, arguments, solved_at=solved_at), None
    if not recipe.plays:
        raise InputError(f"{env} learns from preference data, and has no environment to play.")
    if recipe.envs and (arguments or solved_at is not None):
        raise InputError(f"{env} has several environments, so it takes no -e or --solved-at. Name one of them as ENV.")
    changes: dict[str, Any] = {"env_args": merge(recipe.env_args, arguments, arguments=True)}
    recipe = recipe.model_copy(update=changes | ({} if solved_at is None else {"solved_at": solved_at}))
    add_judges_and_user(recipe, [source := recipe.source()])
    if not arguments and (kept := Provenance.read(run)):
        kept.restore_held_out(source)
    return source, recipe


def _endpoint_rollout(url: str, source: Source, limits: GrpoSettings | None, temperature: float) -> Rollout:
    """With no `limits`, only the server limits a turn: a recipe's default would cut most reasoning short."""
    from drillyard.interop.openai.client import REQUESTS_AT_ONCE, Completions
    from drillyard.interop.openai.policy import EndpointPolicy

    policy = EndpointPolicy(
        server=Completions(url),
        temperature=temperature,
        max_turn_tokens=limits.max_turn_tokens if limits else None,
    )
    max_turns = limits.max_turns if limits else None
    # No more episodes than requests, so that a served environment's sessions do not sit idle in the queue.
    return Rollout(make_env=source.make_env, policy=policy, max_turns=max_turns, concurrency=REQUESTS_AT_ONCE)


def _other_arguments(recipe: Recipe, source: Source) -> list[str]:
    """If this is the run's environment, the arguments that differ. A run may have made its paths absolute."""

    def whole(value: Any) -> Any:
        return os.path.realpath(value) if isinstance(value, str) and value.isprintable() else value

    def spelled(arguments: Mapping[str, Any]) -> dict[str, Any]:
        return {key: whole(value) for key, value in arguments.items()}

    env = str(recipe.env)
    same = whole(env) == whole(source.name) or env.endswith(f":{source.name}")
    then, now = spelled(recipe.env_args), spelled(source.arguments)
    return [key for key in then | now if same and then.get(key) != now.get(key)]


def _run(name: str) -> RunFolder:
    return RunFolder(user_path(name))
