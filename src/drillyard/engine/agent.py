"""A model that is ready to play: its weights, chat format and sampler together."""

from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from transformers import GenerationConfig

from drillyard.core.errors import describe
from drillyard.engine.chat.format import ChatFormat
from drillyard.engine.chat.probe import episode_tokens
from drillyard.engine.cluster import ALONE, Cluster
from drillyard.engine.grammar.grammars import Grammars
from drillyard.engine.kernels.threads import stop_openmp_threads
from drillyard.engine.model.backends.plain import PlainBackend
from drillyard.engine.model.embeddings import repair_untrained
from drillyard.engine.model.language_model import LanguageModel
from drillyard.engine.model.load import load_model, load_tokenizer, stop_ids
from drillyard.engine.model.save import save_model
from drillyard.engine.model.vision import Vision
from drillyard.engine.policy import ModelPolicy
from drillyard.engine.samplers.base import Sampler
from drillyard.engine.samplers.local import LocalSampler
from drillyard.engine.samplers.vllm.sampler import VllmSampler, check_setup
from drillyard.engine.spec import AgentSpec, Decoding


@dataclass(frozen=True, kw_only=True)
class Agent:
    """`repaired` names the template's tokens that had no trained embedding.

    There are `grammars` if the spec wants them, unless `no_grammar` says why there cannot be.
    """

    spec: AgentSpec
    model: LanguageModel
    vision: Vision
    tokenizer: Any
    chat: ChatFormat
    sampler: Sampler
    repaired: list[str]
    grammars: Grammars | None = None
    no_grammar: str | None = None

    @classmethod
    def load(cls, spec: AgentSpec, cluster: Cluster = ALONE) -> "Agent":
        check_setup(spec.vllm)
        name = str(spec.folder or spec.name)
        tokenizer = load_tokenizer(name)
        model = load_model(
            name, lora=spec.lora, compute=spec.compute, seed=spec.seed, cluster=cluster, longest=spec.longest
        )
        vision = Vision(model, name)
        images = vision.tokens if cluster.size == 1 and spec.vllm.mode == "off" else None
        chat = ChatFormat(tokenizer, stop_ids=stop_ids(model), images=images, **spec.chat)
        added = {index: token.content for index, token in tokenizer.added_tokens_decoder.items()}
        repaired = repair_untrained(model, added.keys() & set(episode_tokens(chat.dialogue)), added)
        sampler = _sampler(spec, model)
        stop_openmp_threads()  # The sampler has its own.
        agent = cls(
            spec=spec, model=model, vision=vision, tokenizer=tokenizer, chat=chat, sampler=sampler, repaired=repaired
        )
        return agent.with_grammars() if spec.wants_grammar else agent

    def policy(self, decoding: Decoding | None = None) -> ModelPolicy:
        """By default as it plays held-out tasks."""
        decoding = decoding or self.spec.held_out
        return ModelPolicy(
            chat=self.chat,
            sampler=self.sampler,
            sampling=decoding.sampling,
            max_turn_tokens=decoding.max_turn_tokens,
            max_episode_tokens=_within_context(self.model, decoding.max_episode_tokens),
            grammars=self.grammars if decoding.grammar else None,
            grammars_on_demand=lambda: self._with_grammars.grammars,
        )

    def save(self, folder: Path, *, merge: bool, dtype: str | None = None) -> None:
        """Write the model, and the tokenizer with the template it was trained in. Merging uses the agent up."""
        save_model(
            self.model, folder, merge=merge, dtype=dtype, stop_ids=self.chat.stop_ids, embeddings=bool(self.repaired)
        )
        self._save_decoding(folder)
        self.vision.save(folder)
        self.tokenizer.chat_template = self.chat.template
        if template := self.chat.response_template():
            self.tokenizer.response_template = template
        self.tokenizer.save_pretrained(folder)

    def reported(self) -> Decoding:
        """How it plays held-out tasks, within the model's own context. An export has these settings."""
        decoding = self.spec.held_out
        return replace(decoding, max_episode_tokens=_within_context(self.model, decoding.max_episode_tokens))

    def _save_decoding(self, folder: Path) -> None:
        decoding, config = self.reported(), GenerationConfig.from_pretrained(folder)
        sampling = decoding.sampling
        config.max_new_tokens, config.do_sample, config.top_k = decoding.max_turn_tokens, sampling.temperature > 0, None
        if config.do_sample:
            config.temperature, config.top_k, config.top_p = sampling.temperature, sampling.top_k, sampling.top_p
        config.save_pretrained(folder)

    def notes(self, *, tools: bool = True) -> list[str]:
        """What the user should know about how the model is run, in an environment with `tools` or none."""
        model = self.model
        notes = [f"{self.spec.name} on {model.device}, {str(model.dtype).removeprefix('torch.')}."]
        if isinstance(self.sampler, VllmSampler):
            notes += self.sampler.notes
        if model.cluster.size > 1:
            notes.append(f"{model.cluster.size} processes{', each with a slice of the model' * model.sharded}.")
        if isinstance(backend := model.backend, PlainBackend):
            shares = " It still computes a shared prefix once." * (backend.forks_sampling or backend.forks_update)
            notes.append(f"This model takes the plain path, which is slower: {backend.reason}.{shares}")
        if model.trainable() and model.budget.checkpointing:
            notes.append("Gradient checkpointing is on, which saves memory and makes the update slower.")
        if self.repaired:
            notes.append(
                f"This model never learned the template's tokens {', '.join(self.repaired)}, so they were given new "
                "embeddings. Warm up to teach it their use, or start from an instruction-tuned model."
            )
        if tools and self.no_grammar:
            notes.append(f"Tool calls are not held to a grammar: {self.no_grammar}.")
        if tools and self.grammars:
            slower = "" if model.device.type == "cpu" else " It must see each token, so sampling waits for each."
            notes.append(f"Tool calls are held to a grammar.{slower}")
        return [*notes, self.chat.description]

    @cached_property
    def _with_grammars(self) -> "Agent":
        return self.with_grammars()

    def with_grammars(self) -> "Agent":
        if self.grammars:
            return self
        why = "vLLM does not say which tokens its structured output allowed"
        if self.spec.vllm.mode == "off":
            try:
                return replace(self, grammars=Grammars(self.tokenizer, self.chat, self.model.head.vocabulary))
            except ValueError as error:
                why = f"llguidance cannot read this tokenizer ({describe(error):.200})"
        return replace(self, no_grammar=why)


def _sampler(spec: AgentSpec, model: LanguageModel) -> Sampler:
    if spec.vllm.mode == "off":
        return LocalSampler(model)
    limit = _within_context(model, spec.longest)
    return VllmSampler(model, spec.vllm, name=spec.name, limit=limit, samplings=[d.sampling for d in spec.training])


def _within_context(model: LanguageModel, tokens: int) -> int:
    return min(tokens, getattr(model.config, "max_position_embeddings", None) or tokens)
