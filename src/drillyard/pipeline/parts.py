"""A recipe, resolved once into what each part of a run needs. Nothing after this reads the recipe."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from drillyard.core.textfile import read_text
from drillyard.engine.samplers.base import Sampling
from drillyard.engine.spec import AgentSpec, Decoding
from drillyard.evaluation.settings import EvalSettings
from drillyard.pipeline.recipe import DpoPhase, Phase, Recipe
from drillyard.runs.folder import RunFolder
from drillyard.training.settings import EXPLORATION, SELF, GrpoSettings, WarmupSettings


@dataclass(frozen=True, kw_only=True)
class Parts:
    """A phase's `exploration` is a number. `max_turns` holds in warm-up and evaluation.

    `teaching` is how a model plays as warm-up's teacher, and `teacher_exploration` how much it explores if it is the
    one in training. `agent.held_out` is how the exported model plays, and `as_trained` how `[grpo]` has it play.
    """

    agent: AgentSpec
    warmup: WarmupSettings
    as_trained: Decoding
    teaching: Decoding
    teacher_exploration: float
    phases: Sequence[tuple[Phase | DpoPhase, Decoding]]
    evaluation: EvalSettings
    seed: int
    group_size: int
    concurrency: int
    max_turns: int | None


def resolve(recipe: Recipe, run: RunFolder | None = None) -> Parts:
    """What `run` has stored of its starting model and its chat template stands in for the recipe's own."""
    grpo, warmed, phases = recipe.grpo, bool(recipe.warmup.steps), recipe.training_phases()
    as_trained = _decoding(grpo, auto=not warmed)
    sampling = replace(as_trained.sampling, temperature=recipe.eval.temperature)
    held_out = replace(as_trained, sampling=sampling, grammar=False)
    playing = [phase if isinstance(phase, Phase) else grpo for phase in phases]
    training = [_decoding(settings, auto=not warmed) for settings in playing]
    teaching = _decoding(grpo, auto=True)
    own = [as_trained, *training, *([teaching] if warmed and recipe.warmup.teacher == SELF else [])]
    wants_grammar = recipe.plays and any(decoding.grammar for decoding in own)
    template = run.template() if run else None
    if template is None and recipe.chat_template:
        template = read_text(Path(recipe.chat_template))
    chat = {"template": template, "template_kwargs": recipe.chat_template_kwargs, "tool_format": recipe.tool_format}
    agent = AgentSpec(
        name=recipe.model,
        folder=run.start.resolve() if run and run.start.exists() else None,
        held_out=held_out,
        training=training,
        seed=recipe.seed,
        lora=recipe.lora,
        compute=recipe.compute,
        vllm=recipe.vllm,
        chat=chat | {"response_template": recipe.response_template and not wants_grammar},
        wants_grammar=wants_grammar,
        requires_grammar=any(settings.grammar is True for settings in (grpo, *playing)),
    )
    exploring = [
        p.model_copy(update={"exploration": _exploration(p, auto=not warmed)}) if isinstance(p, Phase) else p
        for p in phases
    ]
    return Parts(
        agent=agent,
        warmup=recipe.warmup,
        as_trained=as_trained,
        teaching=teaching,
        teacher_exploration=_exploration(grpo, auto=True),
        phases=list(zip(exploring, training, strict=True)),
        evaluation=recipe.eval,
        seed=recipe.seed,
        group_size=grpo.group_size,
        concurrency=recipe.concurrency,
        max_turns=grpo.max_turns,
    )


def _decoding(settings: GrpoSettings, *, auto: bool) -> Decoding:
    return Decoding(
        sampling=Sampling(temperature=settings.temperature, top_k=settings.top_k, top_p=settings.top_p),
        max_turn_tokens=settings.max_turn_tokens,
        max_episode_tokens=settings.max_episode_tokens,
        grammar=auto if settings.grammar == "auto" else settings.grammar,
    )


def _exploration(settings: GrpoSettings, *, auto: bool) -> float:
    return EXPLORATION * auto if settings.exploration is None else settings.exploration
