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
) -> Callable[[], LanguageModel | ServedTeacher]:
    """Refuse it now, from its tokenizer and config. Return what loads its weights, once the stage's turn comes."""
    name = str(settings.teacher)
    try:
        if is_endpoint(name):
            served = ServedTeacher(name, settings.teacher_top_k, student.model.device)
            _check_server(student, served, _model_spec(student, name), has_tools)
            return lambda: served
        if (run := RunFolder(Path(name))).exists():
            spec = resolve(stored_recipe(run), run).agent
            run.checkpoint()  # There must be one.
        else:
            spec = _model_spec(student, name)
        source = str(spec.folder or spec.name)
        tokenizer = load_tokenizer(source)
        _check_tokens(student, tokenizer, load_config(source))
        _check_format(student, ChatFormat(tokenizer, stop_ids=student.chat.stop_ids, **spec.chat), has_tools)
    except (InputError, RunError) as error:
        raise InputError(f"distill.teacher {name}: {error}") from error

    def load_weights() -> LanguageModel:
        model = load_frozen(run if run.exists() else spec, student.spec.compute, student.model.device).model
        gc.collect()  # The rest of the agent refers to itself, and would keep the weights alive past the stage.
        return model

    return load_weights


def _model_spec(student: Agent, name: str) -> AgentSpec:
    """A model with no call syntax of its own was trained in none, and is shown the student's."""
    own = student.spec
    fallback = "auto-compact" if student.chat.tool_format == "compact" else "auto"
    chat = {**own.chat, "template": None, "tool_format": fallback}
    held_out = replace(own.held_out, max_episode_tokens=own.longest)
    return AgentSpec(name=name, held_out=held_out, chat=chat)


def _check_server(student: Agent, served: ServedTeacher, spec: AgentSpec, has_tools: bool) -> None:
    if not served.has_vocabulary(student.tokenizer):
        raise InputError(_OTHER_TOKENIZER)
    _check_context(student, served.context)
    tokenizer = copy(student.tokenizer)
    tokenizer.chat_template = served.chat_template()
    _check_format(student, ChatFormat(tokenizer, stop_ids=student.chat.stop_ids, **spec.chat), has_tools)
    # The student may sample any of its embeddings, so the last must be one that the server takes.
    served.predict([Sample(tokens=(student.model.config.vocab_size - 1, 0), targets=(1,))])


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


def _check_format(student: Agent, chat: ChatFormat, has_tools: bool) -> None:
    for render in (chat_tokens, episode_tokens) if has_tools else (chat_tokens,):
        ours, theirs = (render(each.dialogue) for each in (student.chat, chat))
        if ours == theirs:
            continue
        start = shared_length(ours, theirs)
        has, expects = (student.tokenizer.decode(tokens[start:])[:40] for tokens in (ours, theirs))
        what = "chat template" if render is chat_tokens else "way of writing tools and calls"
        raise InputError(
            f"It was trained in another {what}: where the student has {has!r}, it expects {expects!r}. Give the "
            f"student the teacher's chat_template, chat_template_kwargs and tool_format ({chat.tool_format}). "
            f"{_INSTEAD}"
        )
