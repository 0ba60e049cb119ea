"""A recipe's model, ready to play: its weights, chat format and sampler together."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from drillyard.chat.format import ChatFormat
from drillyard.chat.probe import episode_tokens
from drillyard.cluster import ALONE, Cluster
from drillyard.errors import InputError, describe
from drillyard.grammar.grammars import Grammars
from drillyard.model.embeddings import repair_untrained
from drillyard.model.language_model import LanguageModel
from drillyard.model.load import load_model, load_tokenizer, stop_ids
from drillyard.model.save import save_model
from drillyard.policies.model import ModelPolicy
from drillyard.recipe import Recipe, stored_recipe
from drillyard.runs.folder import RunFolder
from drillyard.samplers.base import Sampler, Sampling
from drillyard.samplers.local import LocalSampler
from drillyard.samplers.vllm.sampler import VllmSampler, check_setup
from drillyard.textfile import read_text
from drillyard.training.checkpoint import read_weights
from drillyard.training.settings import SELF, GrpoSettings


@dataclass(frozen=True, kw_only=True)
class Agent:
    """`repaired` names the template's tokens that had no trained embedding.

    There are `grammars` if some stage wants them, unless `no_grammar` says why there cannot be.
    """

    recipe: Recipe
    model: LanguageModel
    tokenizer: Any
    chat: ChatFormat
    sampler: Sampler
    repaired: list[str]
    grammars: Grammars | None = None
    no_grammar: str | None = None

    @classmethod
    def load(
        cls, recipe: Recipe, *, trainable: bool, run: RunFolder | None = None, cluster: Cluster = ALONE
    ) -> "Agent":
        """What `run` has stored of its starting model and its chat template stands in for the recipe's own."""
        name = str(run.start.resolve()) if run is not None and run.start.exists() else recipe.model
        template = run.template() if run is not None else None
        if template is None and recipe.chat_template:
            template = read_text(Path(recipe.chat_template))
        check_setup(recipe.vllm)
        tokenizer = load_tokenizer(name)
        lora = recipe.lora if trainable else None
        model = load_model(name, lora=lora, compute=recipe.compute, seed=recipe.seed, cluster=cluster)
        chat = ChatFormat(
            tokenizer,
            stop_ids=stop_ids(model),
            template=template,
            tool_format=recipe.tool_format,
            template_kwargs=recipe.chat_template_kwargs,
        )
        added = {index: token.content for index, token in tokenizer.added_tokens_decoder.items()}
        repaired = repair_untrained(model, added.keys() & set(episode_tokens(chat.dialogue)), added)
        sampler = _sampler(recipe, model)
        agent = cls(recipe=recipe, model=model, tokenizer=tokenizer, chat=chat, sampler=sampler, repaired=repaired)
        return agent._with_grammars()

    def _with_grammars(self) -> "Agent":
        recipe = self.recipe
        phases = [recipe.grpo, *recipe.grpo_phases()]
        teaches = recipe.warmup.steps and recipe.warmup.teacher == SELF and recipe.grpo.grammar
        if not (teaches or any(map(recipe.uses_grammar, phases))):
            return self
        why = "vLLM does not say which tokens its structured output allowed"
        if recipe.vllm.mode == "off":
            try:
                return replace(self, grammars=Grammars(self.tokenizer, self.chat, self.model.head.vocabulary))
            except ValueError as error:
                why = f"llguidance cannot read this tokenizer ({describe(error):.200})"
        if any(phase.grammar is True for phase in phases):
            raise InputError(f"grpo.grammar cannot be true: {why}.")
        return replace(self, no_grammar=why)

    @classmethod
    def from_run(cls, run: RunFolder, checkpoint: Path | None = None) -> "Agent":
        """The model at a checkpoint, by default the newest, on whatever device this machine has, without vLLM."""
        weights = read_weights(checkpoint or run.checkpoint())
        recipe = stored_recipe(run, {"compute.device": "auto", "vllm.mode": "off"})
        agent = cls.load(recipe, trainable=True, run=run)
        agent.model.restore(weights)
        return agent

    def save(self, folder: Path, *, merge: bool, dtype: str | None = None) -> None:
        """Write the model, and the tokenizer with the template it was trained in. Merging uses the agent up."""
        save_model(
            self.model, folder, merge=merge, dtype=dtype, stop_ids=self.chat.stop_ids, embeddings=bool(self.repaired)
        )
        self.tokenizer.chat_template = self.chat.template
        self.tokenizer.save_pretrained(folder)

    def policy(self, settings: GrpoSettings, temperature: float | None = None) -> ModelPolicy:
        temperature = settings.temperature if temperature is None else temperature
        return ModelPolicy(
            chat=self.chat,
            sampler=self.sampler,
            sampling=Sampling(temperature=temperature, top_k=settings.top_k, top_p=settings.top_p),
            max_turn_tokens=settings.max_turn_tokens,
            max_episode_tokens=self.episode_limit(settings),
            grammars=self.grammars if self.recipe.uses_grammar(settings) else None,
        )

    def held_out_policy(self) -> ModelPolicy:
        """The same limits at every stage, so that stages can be compared."""
        return self.policy(self.recipe.grpo, self.recipe.eval.temperature)

    def episode_limit(self, settings: GrpoSettings) -> int:
        return _within_context(self.model, settings.max_episode_tokens)

    def notes(self, *, tools: bool = True) -> list[str]:
        """What the user should know about how the model is run, in an environment with `tools` or none."""
        model = self.model
        notes = [f"{self.recipe.model} on {model.device}, {str(model.dtype).removeprefix('torch.')}."]
        if isinstance(self.sampler, VllmSampler):
            notes += self.sampler.notes
        if model.cluster.size > 1:
            notes.append(f"{model.cluster.size} processes{', each with a slice of the model' * model.sharded}.")
        if model.plain_reason:
            notes.append(f"This model takes the plain path, which is slower: {model.plain_reason}.")
        if self.repaired:
            notes.append(
                f"This model never learned the template's tokens {', '.join(self.repaired)}, so they were given new "
                "embeddings. Warm up to teach it their use, or start from an instruction-tuned model."
            )
        if tools and self.no_grammar:
            notes.append(f"Tool calls are not held to a grammar: {self.no_grammar}.")
        if tools and self.grammars:
            slower = "" if model.device.type == "cpu" else " It must see each token, so they are not drawn in bursts."
            notes.append(f"Tool calls are held to a grammar, one call a turn.{slower}")
        return [*notes, self.chat.description]


def _sampler(recipe: Recipe, model: LanguageModel) -> Sampler:
    if recipe.vllm.mode == "off":
        return LocalSampler(model)
    phases = recipe.grpo_phases()
    limit = _within_context(model, max(settings.max_episode_tokens for settings in (recipe.grpo, *phases)))
    samplings = [Sampling(temperature=phase.temperature, top_k=phase.top_k, top_p=phase.top_p) for phase in phases]
    return VllmSampler(model, recipe.vllm, name=recipe.model, limit=limit, samplings=samplings)


def _within_context(model: LanguageModel, tokens: int) -> int:
    return min(tokens, getattr(model.config, "max_position_embeddings", None) or tokens)
