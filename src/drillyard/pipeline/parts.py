"""A recipe, resolved once into what each part of a run needs. Nothing after this reads the recipe."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from drillyard.core.textfile import read_text
from drillyard.engine.samplers.base import Sampling
from drillyard.engine.spec import AgentSpec, Decoding
from drillyard.evaluation.settings import EvalSettings
from drillyard.pipeline.defaults import with_grammar
from drillyard.pipeline.recipe import Recipe
from drillyard.runs.folder import RunFolder
from drillyard.training.settings import SELF, GrpoSettings, OptimizerSettings


@dataclass(frozen=True, kw_only=True)
class Parts:
    """`stages` has, by name, each one's settings and how a model plays in it. In the warm-up that is the teacher.

    `agent.held_out` is how the exported model plays, and `as_trained` how `[grpo]` has it play.
    `max_turns` holds wherever a stage has no limit of its own, and in evaluation.
    """

    agent: AgentSpec
    stages: Mapping[str, tuple[OptimizerSettings, Decoding]]
    as_trained: Decoding
    evaluation: EvalSettings
    seed: int
    group_size: int
    grpo: GrpoSettings
    concurrency: int
    max_turns: int | None


def resolve(recipe: Recipe, run: RunFolder | None = None) -> Parts:
    """What `run` has stored of its starting model and its chat template stands in for the recipe's own."""
    recipe = with_grammar(recipe)
    grpo, warmup = recipe.grpo, recipe.warmup
    as_trained = _decoding(grpo)
    sampling = replace(as_trained.sampling, temperature=recipe.eval.temperature)
    decodings = {p.name: _decoding(p if isinstance(p, GrpoSettings) else grpo) for p in recipe.training_phases()}
    training = list(decodings.values())
    decodings["warmup"] = replace(as_trained, grammar=warmup.grammar is True)
    own = [as_trained, *training, *([decodings["warmup"]] if warmup.steps and warmup.teacher == SELF else [])]
    wants_grammar = recipe.plays and any(decoding.grammar for decoding in own)
    template = run.template() if run else None
    if template is None and recipe.chat_template:
        template = read_text(Path(recipe.chat_template))
    chat = {"template": template, "template_kwargs": recipe.chat_template_kwargs, "tool_format": recipe.tool_format}
    agent = AgentSpec(
        name=recipe.model,
        folder=run.start.resolve() if run and run.start.exists() else None,
        held_out=replace(as_trained, sampling=sampling, grammar=False),
        training=training,
        seed=recipe.seed,
        lora=recipe.lora,
        compute=recipe.compute,
        vllm=recipe.vllm,
        # A syntax that only the tokenizer can read has no grammar.
        chat=chat | {"response_template": not wants_grammar and (run is None or run.allows_response_template())},
        wants_grammar=wants_grammar,
    )
    return Parts(
        agent=agent,
        stages={name: (settings, decodings[name]) for name, settings in recipe.stages().items()},
        as_trained=as_trained,
        evaluation=recipe.eval,
        seed=recipe.seed,
        group_size=grpo.group_size,
        grpo=grpo,
        concurrency=recipe.concurrency,
        max_turns=grpo.max_turns,
    )


def _decoding(settings: GrpoSettings) -> Decoding:
    return Decoding(
        sampling=Sampling(temperature=settings.temperature, top_k=settings.top_k, top_p=settings.top_p),
        max_turn_tokens=settings.max_turn_tokens,
        max_episode_tokens=settings.max_episode_tokens,
        grammar=settings.grammar is True,
    )
