"""The model's own layers on the token tree, so that each distinct token is computed once."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from drillyard.engine.model.attention import BlockPass
from drillyard.engine.model.backends.base import Backend, Hidden
from drillyard.engine.model.cache import TreeCache
from drillyard.engine.model.flex import FlexPass
from drillyard.engine.model.language_model import LanguageModel
from drillyard.engine.model.prefix import SharedPrefix
from drillyard.engine.model.sample import Sample, split_samples
from drillyard.engine.tree import Span, TokenTree, new_nodes, shared_length


@dataclass(frozen=True, kw_only=True)
class TreeBackend(Backend):
    """On a GPU it may use `flex` attention in the update, and Triton's kernels for decoding and for the head."""

    name = "tree"
    flex: bool = False
    triton_attention: bool = False
    triton_head: bool = False

    def split(self, model: LanguageModel, samples: Sequence[Sample], budget: int) -> list[list[int]]:
        return split_samples(samples, budget, shared=True)

    def hidden(self, model: LanguageModel, samples: Sequence[Sample], prefix: SharedPrefix | None = None) -> Hidden:
        tree, spans, paths = TokenTree(), [], [list[int]() for _ in samples]
        first = tree.extend([], samples[0].tokens[: prefix.length]) if prefix else 0
        for sample, path in sorted(zip(samples, paths, strict=True), key=lambda pair: pair[0].inputs):
            if count := tree.extend(path, sample.inputs):
                spans.append(Span(path=np.array(path), count=count))
        nodes = [[path[target - 1] - first for target in s.targets] for s, path in zip(samples, paths, strict=True)]
        rows = {node: row for row, node in enumerate(sorted({node for own in nodes for node in own}))}
        states = self.compute(model, tree, spans, prefix, torch.tensor(list(rows), device=model.device))
        return Hidden(states=states, rows=[[rows[node] for node in own] for own in nodes], head=model.head)

    def compute(
        self, model: LanguageModel, tree: TokenTree, spans: list[Span], prefix: SharedPrefix | None, wanted: Tensor
    ) -> Tensor:
        """Compute the nodes of the spans, which are the tree's last, and return the final states of those `wanted`."""
        tokens, positions = model.inputs(tree, new_nodes(spans).tolist())
        model.prepare(tree=True, training=torch.is_grad_enabled())
        store = prefix.write if prefix else None
        tree_pass = FlexPass(spans, model.device) if self.flex else BlockPass(spans, store, model.device)
        with model.autocast():
            return model.own_decoder(tokens, positions, tree_pass).index_select(0, wanted)

    def cache(self, model: LanguageModel, *, bursts: bool = False) -> TreeCache:
        """An empty KV cache, for a sampler that decodes in `bursts` or does not."""
        return TreeCache(model, triton=self.triton_attention)

    def fast_paths(self, model: LanguageModel) -> list[str]:
        on = {"FlexAttention": self.flex, "Triton attention": self.triton_attention, "Triton head": self.triton_head}
        return ["token tree", *(name for name, used in on.items() if used)]

    def can_share_prefix(self, model: LanguageModel) -> bool:
        """Checkpointing would write it twice, FlexAttention takes only whole trees, and FSDP counts passes."""
        return not (model.budget.checkpointing or self.flex or model.sharded)

    def shared_prefix(self, model: LanguageModel, samples: Sequence[Sample]) -> SharedPrefix | None:
        """It stops short of any node that predicts a target."""
        prompts = [sample.tokens[: sample.targets[0] - 1] for sample in samples]
        length = shared_length(min(prompts), max(prompts))
        if not (length and self.can_share_prefix(model)):
            return None
        tree, prefix = TokenTree(), SharedPrefix(length)
        tree.extend([], prompts[0][:length])
        chain = Span(path=np.arange(length), count=length)
        self.compute(model, tree, [chain], prefix, torch.tensor([0], device=model.device))
        return prefix

    def head_kernel(self, model: LanguageModel) -> Callable[..., Tensor] | None:
        if not self.triton_head:
            return None
        from drillyard.engine.kernels.gpu.head import logprobs

        return lambda states, *arguments: logprobs(model.head, states.to(model.dtype), *arguments)
