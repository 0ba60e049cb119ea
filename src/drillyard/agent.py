"""A recipe's model, ready to play: its weights, chat format and sampler together."""

from dataclasses import dataclass
from pathlib import Path

from drillyard.chat.format import ChatFormat
from drillyard.errors import InputError
from drillyard.model.language_model import LanguageModel
from drillyard.model.load import load_model, load_tokenizer, stop_ids
from drillyard.policies.model import ModelPolicy
from drillyard.recipe import Recipe, load_recipe
from drillyard.runs.folder import RunFolder
from drillyard.samplers.base import Sampler, Sampling
from drillyard.samplers.local import LocalSampler
from drillyard.textfile import read_text
from drillyard.training.checkpoint import read_weights
from drillyard.training.settings import GrpoSettings


@dataclass(frozen=True, kw_only=True)
class Agent:
    recipe: Recipe
    model: LanguageModel
    chat: ChatFormat
    sampler: Sampler

    @classmethod
    def load(cls, recipe: Recipe, *, trainable: bool) -> "Agent":
        template = read_text(Path(recipe.chat_template)) if recipe.chat_template else None
        tokenizer = load_tokenizer(recipe.model)
        model = load_model(
            recipe.model, lora=recipe.lora if trainable else None, compute=recipe.compute, seed=recipe.seed
        )
        chat = ChatFormat(
            tokenizer,
            stop_ids=stop_ids(model),
            template=template,
            tool_format=recipe.tool_format,
            template_kwargs=recipe.chat_template_kwargs,
        )
        return cls(recipe=recipe, model=model, chat=chat, sampler=LocalSampler(model))

    @classmethod
    def from_run(cls, run: RunFolder) -> "Agent":
        """The model at the run's newest checkpoint, on whatever device this machine has."""
        run.summary()
        if (latest := run.checkpoints.latest()) is None:
            raise InputError(f"Run {run.path} has no checkpoint yet.")
        agent = cls.load(load_recipe(run.recipe_file, {"compute.device": "auto"}), trainable=True)
        agent.model.restore(read_weights(latest[1]))
        return agent

    def policy(self, settings: GrpoSettings, temperature: float | None = None) -> ModelPolicy:
        temperature = settings.temperature if temperature is None else temperature
        return ModelPolicy(
            chat=self.chat,
            sampler=self.sampler,
            sampling=Sampling(temperature=temperature, top_k=settings.top_k, top_p=settings.top_p),
            max_turn_tokens=settings.max_turn_tokens,
            max_episode_tokens=self.episode_limit(settings),
        )

    def held_out_policy(self) -> ModelPolicy:
        """The same limits at every stage, so that stages can be compared."""
        return self.policy(self.recipe.grpo, self.recipe.eval.temperature)

    def episode_limit(self, settings: GrpoSettings) -> int:
        context = getattr(self.model.config, "max_position_embeddings", None)
        return min(settings.max_episode_tokens, context or settings.max_episode_tokens)

    def notes(self) -> list[str]:
        """What the user should know about how the model is run."""
        model = self.model
        notes = [f"{self.recipe.model} on {model.device}, {str(model.dtype).removeprefix('torch.')}."]
        if model.plain_reason:
            notes.append(f"This model takes the plain path, which is slower: {model.plain_reason}.")
        return [*notes, self.chat.description]
