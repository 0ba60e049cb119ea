"""The teacher of a distillation stage. It reads the student's own tokens, so they must mean the same to it."""

import gc
from collections.abc import Callable
from copy import copy
from dataclasses import replace
from pathlib import Path
from typing import Any

from drillyard.core.errors import InputError, RunError
from drillyard.engine.agent import Agent
from drillyard.engine.chat.format import ChatFormat
from drillyard.engine.chat.probe import chat_tokens, episode_tokens
from drillyard.engine.model.language_model import LanguageModel
from drillyard.engine.model.load import load_config, load_tokenizer
from drillyard.engine.model.sample import Sample
from drillyard.engine.samplers.vllm.teacher import ServedTeacher
from drillyard.engine.spec import AgentSpec
from drillyard.engine.tree import shared_length
from drillyard.interop.openai import is_endpoint
from drillyard.pipeline.frozen_models import load_frozen
from drillyard.pipeline.load import stored_recipe
from drillyard.pipeline.parts import resolve
from drillyard.runs.folder import RunFolder
from drillyard.training.settings import DistillSettings

_INSTEAD = "To learn from its episodes instead, give it as warmup.teacher."
_OTHER_TOKENIZER = f"Its tokenizer is not the student's, so it cannot score the student's tokens. {_INSTEAD}"


def checked_teacher(
    student: Agent, settings: DistillSettings, *, has_tools: bool
) -> tuple[Callable[[], LanguageModel | ServedTeacher], str | None]:
    """Refuse it now, from its tokenizer and config. Return what loads its weights, once the stage's turn comes.

    Also return why it cannot score an episode with tools, if so: `has_tools` is known of only one task.
    """
    name = str(settings.teacher)
    served: ServedTeacher | None = None
    run, spec = RunFolder(Path(name)), _model_spec(student, name)
    try:
        if is_endpoint(name):
            served = ServedTeacher(name, settings.teacher_top_k, student.model.device)
            tokenizer = _served_tokenizer(student, served)
        else:
            if run.exists():
                spec = resolve(stored_recipe(run), run).agent
                run.checkpoint()  # There must be one.
            tokenizer = load_tokenizer(source := str(spec.folder or spec.name))
            _check_tokens(student, tokenizer, load_config(source))
        chat = ChatFormat(tokenizer, stop_ids=student.chat.stop_ids, **spec.chat)
        why_no_tools = _mismatch(student, chat, episode_tokens, "way of writing tools and calls")
        if why := _mismatch(student, chat, chat_tokens, "chat template") or (has_tools and why_no_tools):
            raise InputError(why)
    except (InputError, RunError) as error:
        raise InputError(f"distill.teacher {name}: {error}") from error

    def load() -> LanguageModel | ServedTeacher:
        if served:
            return served
        model = load_frozen(run if run.exists() else spec, student.spec.compute, student.model.device).model
        gc.collect()  # The rest of the agent refers to itself, and would keep the weights alive past the stage.
        return model

    return load, why_no_tools and f"distill.teacher {name}: {why_no_tools}"


def _model_spec(student: Agent, name: str) -> AgentSpec:
    """A model with no call syntax of its own was trained in none, and is shown the student's."""
    own = student.spec
    fallback = "auto-compact" if student.chat.tool_format == "compact" else "auto"
    chat = {**own.chat, "template": None, "tool_format": fallback}
    held_out = replace(own.held_out, max_episode_tokens=own.longest)
    return AgentSpec(name=name, held_out=held_out, chat=chat)


def _served_tokenizer(student: Agent, served: ServedTeacher) -> Any:
    """The student's with the server's template, once the server is known to score the student's tokens."""
    if not served.has_vocabulary(student.tokenizer):
        raise InputError(_OTHER_TOKENIZER)
    _check_context(student, served.context)
    tokenizer = copy(student.tokenizer)
    tokenizer.chat_template = served.chat_template()
    # The student may sample any of its embeddings, so the last must be one that the server takes.
    served.predict([Sample(tokens=(student.model.config.vocab_size - 1, 0), targets=(1,))])
    return tokenizer


def _check_tokens(student: Agent, tokenizer: Any, config: Any) -> None:
    if tokenizer.get_vocab() != student.tokenizer.get_vocab():
        raise InputError(_OTHER_TOKENIZER)
    if config.vocab_size < (wanted := student.model.config.vocab_size):
        raise InputError(f"It has {config.vocab_size} embeddings, fewer than the student's {wanted}. {_INSTEAD}")
    _check_context(student, getattr(config, "max_position_embeddings", None))


def _check_context(student: Agent, context: int | None) -> None:
    if context and context < (limit := student.reported().max_episode_tokens):
        raise InputError(
            f"It reads at most {context} tokens, and an episode may have {limit}. Lower grpo.max_episode_tokens."
        )


def _mismatch(student: Agent, chat: ChatFormat, render: Callable[..., list[int]], what: str) -> str | None:
    ours, theirs = (render(each.dialogue) for each in (student.chat, chat))
    if ours == theirs:
        return None
    start = shared_length(ours, theirs)
    has, expects = (student.tokenizer.decode(tokens[start:])[:40] for tokens in (ours, theirs))
    return (
        f"It was trained in another {what}: where the student has {has!r}, it expects {expects!r}. Give the "
        f"student the teacher's chat_template, chat_template_kwargs and tool_format ({chat.tool_format}). {_INSTEAD}"
    )
