"""`to_trl`: any environment as the keyword arguments of TRL's `GRPOTrainer`. TRL itself is never imported."""

import inspect
import json
import re
import warnings
from collections.abc import Callable, Coroutine, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict
from functools import reduce
from operator import or_
from typing import Any, Literal

from drillyard.core.background import wait_for
from drillyard.core.episode import Message, Reply, Score, Split, Task, ToolCall, text_of
from drillyard.core.errors import InputError, RunError, describe
from drillyard.core.overrides import env_arguments
from drillyard.envs.base import Env, defines
from drillyard.envs.configured import EnvFactory
from drillyard.envs.replaying import ReplayingSession
from drillyard.envs.session import Session
from drillyard.interop.openenv.client.base import RemoteEnv
from drillyard.interop.openenv.client.connection import NoSession
from drillyard.interop.sources import Source, is_url

# TRL starts a whole batch before it ends an episode, so our own sessions never come free while one waits.
_QUEUE_SECONDS = 10.0
_OVER = "The episode is over. Reply without calling a tool."
_REPLY = {
    "description": "Say something to the user, and get their answer.",
    "parameters": {"properties": {"text": {"type": "string"}}, "required": ["text"]},
}
_TYPES = {"string": str, "integer": int, "number": float, "boolean": bool, "object": dict, "null": type(None)}


def to_trl(env: str | type, *, env_args: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """`environment_factory`, `train_dataset`, `eval_dataset` and `reward_funcs` for an environment.

    `GRPOTrainer(model=..., args=..., **drillyard.to_trl("ops"))`. An episode whose environment fails gets the reward
    None, with a warning.
    """
    try:
        from datasets import Dataset
    except ImportError as error:
        raise InputError("to_trl needs the datasets extra: pip install 'drillyard[datasets]'.") from error
    source = Source(env, env_arguments(env_args))
    session = Session(source.make_env, source.tasks("train")[0])
    try:
        wait_for(session.start())
    except Exception as error:
        raise InputError(f"Environment {source.name} cannot start its first task. {describe(error)}") from error
    finally:
        wait_for(session.close())
    system = [{"role": "system", "content": source.probe.system}] if source.probe.system else []

    def data_set(split: Split) -> Any:
        # TRL appends what `reset` returns to the last message. A task travels as JSON, since its data has no one shape.
        tasks = [json.dumps(asdict(task)) for task in source.tasks(split)]
        return Dataset.from_dict({"prompt": [[*system, {"role": "user", "content": ""}]] * len(tasks), "task": tasks})

    def make_env() -> Env:
        if isinstance(made := source.make_env(), RemoteEnv):
            made.patience = _QUEUE_SECONDS
        return made

    members = _tool_methods(session) | {"_make_env": staticmethod(make_env), "_system": system}
    return {
        "environment_factory": type(
            source.name if is_url(source.name) else type(source.probe).__name__, (_Episodes,), members
        ),
        "train_dataset": data_set("train"),
        "eval_dataset": data_set("eval"),
        "reward_funcs": [environment_reward],
    }


def environment_reward(
    environments: Sequence["_Episodes"],
    completions: Sequence[Sequence[Message]],
    log_metric: Callable[[str, float], None] = lambda name, value: None,
    **columns: Any,
) -> list[float | None]:
    """End each episode and score it."""
    scores = [episode._finish(messages[-1]) for episode, messages in zip(environments, completions, strict=True)]
    # Always the same names, because TRL gathers each logged metric from every process.
    log_metric("environment/errors", scores.count(None) / len(scores))
    log_metric("environment/solved", sum(score.solved for score in scores if score) / len(scores))
    return [score.reward if score else None for score in scores]


class _Episodes:
    """TRL reuses one of these for episode after episode, and offers every public method but `reset` as a tool."""

    _make_env: EnvFactory
    _system: list[Message]
    _session: Session | None = None
    _turns = 0

    def reset(self, task: str, **columns: Any) -> str:
        self._close()
        self._session, self._turns = ReplayingSession(self._make_env, Task(**json.loads(task))), 0
        opening = self._guarded(self._session.start())
        if opening is None:
            return _OVER
        return "\n\n".join(text_of(message) for message in opening if message not in self._system)

    def _act(self, reply: Reply) -> str:
        """TRL does not say where a turn ends, so each call counts as one."""
        session = self._session
        if session is None or session.env.done or self._turns >= session.env.max_turns:
            return _OVER
        self._turns += 1
        response = self._guarded(session.act(reply))
        return "\n".join(map(text_of, response.messages)) if response and response.messages else _OVER

    def _finish(self, last: Message) -> Score | None:
        said = last["role"] == "assistant" and not last.get("tool_calls")
        if said and self._session and defines(self._session.env, "reply"):
            self._act(Reply(text=text_of(last)))
        score = self._guarded(self._session.score()) if self._session else None
        self._close()
        return score

    def _guarded(self, work: Coroutine[Any, Any, Any]) -> Any:
        """Left to TRL, the environment's failure would be shown to the model and the episode scored."""
        try:
            return wait_for(work)
        except NoSession as error:
            self._close()
            raise RunError(f"{error}. TRL needs a session for every episode of a generation batch at once.") from None
        except Exception as error:
            warnings.warn(f"An episode of {type(self).__name__} gets no reward. {describe(error)}", stacklevel=2)
            self._close()
            return None

    def _close(self) -> None:
        session, self._session = self._session, None
        if session:
            with suppress(Exception):  # A failure to tidy up does not change the verdict.
                wait_for(session.close())


def _tool_methods(session: Session) -> dict[str, Any]:
    if not session.tools and session.env.max_turns > 1:  # TRL has no user's turn, so a dialogue needs a tool.
        return {"reply": _method("reply", _REPLY, lambda arguments: Reply(text=str(arguments.get("text", ""))))}

    def caller(name: str) -> Callable[[dict[str, Any]], Reply]:
        return lambda arguments: Reply(calls=(ToolCall(name=name, arguments=arguments),))

    methods = {}
    for name, tool in session.tools.items():
        offered = f"call_{name}" if name in ("reset", "get_reward") or name.startswith("_") else name
        methods[offered] = _method(offered, tool.schema()["function"], caller(name))
    return methods


def _method(name: str, schema: Mapping[str, Any], reply: Callable[[dict[str, Any]], Reply]) -> Callable[..., str]:
    """A method from whose signature and docstring transformers derives `schema` again. The session checks its calls."""

    def method(self: _Episodes, /, **arguments: Any) -> str:
        return self._act(reply(arguments))

    def line(text: str) -> str:
        return re.sub(r"(Args|Returns|Raises):", r"\1 -", " ".join(text.split()))

    fields, named = schema["parameters"].get("properties", {}), schema["parameters"].get("$defs", {})
    required = schema["parameters"].get("required", ())
    parameters, notes = [inspect.Parameter("_self", inspect.Parameter.POSITIONAL_ONLY)], []
    for key, field in fields.items():
        hint, default = _hint(field, named), inspect.Parameter.empty if key in required else field.get("default")
        try:
            parameters.append(inspect.Parameter(key, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=hint))
        except ValueError:
            raise InputError(f"TRL cannot offer tool {name}: its argument {key!r} is not a Python name.") from None
        note = field.get("description") or key
        if '"properties"' in (shape := json.dumps(field | ({"$defs": named} if "$ref" in str(field) else {}))):
            note += f" Schema: {shape}"  # A type hint cannot carry an object's fields.
        notes.append(f"    {key}: {line(note)}")
    method.__name__ = method.__qualname__ = name
    method.__doc__ = "\n".join([line(schema["description"] or name), *(["", "Args:", *notes] if notes else [])])
    method.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters[1:]}
    method.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    return method


def _hint(schema: Mapping[str, Any], named: Mapping[str, Any]) -> Any:
    if "$ref" in schema:
        target = schema["$ref"].rpartition("/")[2]
        return _hint(named.get(target, {}), {key: value for key, value in named.items() if key != target})
    if values := schema.get("enum") or ([schema["const"]] if "const" in schema else None):
        return Literal[tuple(values)]
    kind = schema.get("type", "")
    if options := schema.get("anyOf") or ([{"type": item} for item in kind] if isinstance(kind, list) else None):
        return reduce(or_, (_hint(option, named) for option in options))
    if kind == "array":
        return list[_hint(schema["items"], named)] if schema.get("items") else list  # type: ignore[misc]
    return _TYPES.get(kind, Any)
