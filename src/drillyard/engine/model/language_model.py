"""A loaded model, with the two ways to run it: on a token tree, or by its own padded forward pass."""

import gc
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from drillyard.core.errors import RunError
from drillyard.engine.cluster import Cluster
from drillyard.engine.kernels.attention import WIDEST_HEAD, Attention
from drillyard.engine.kernels.cpu import built_library, checked_kernels
from drillyard.engine.kernels.products import Products
from drillyard.engine.model.attention import TREE_ATTENTION, TreePass
from drillyard.engine.model.fused.decoder import FusedDecoder
from drillyard.engine.model.fused.kept import KeptActivations
from drillyard.engine.model.head import Head
from drillyard.engine.model.memory import Budget, empty_cache, free_bytes, is_out_of_memory
from drillyard.engine.model.sharding import is_sliced, joined, sliced_like
from drillyard.engine.model.tree import TokenTree

T = TypeVar("T")


class LanguageModel:
    """`module` is transformers' causal model, with any LoRA layers in place. `version` counts weight changes.

    `adapter` is peft's handle on those layers. `plain_reason` says why the token tree is not used, if it is not.
    `fused`, `flex` and the `triton` kernels are faster ways through the tree, set once they agree with the plain one.
    So are `chunked_head` and `forks`, for the plain path. A model that runs episodes `alone` has one in each pass.
    `plain_inputs` makes the plain path's arguments of its tokens, and reads a sampled image `placeholder` as token 0.
    While the model `keeps`, the sampler leaves its activations in `kept`, for the update.
    """

    def __init__(self, module: Any, *, adapter: Any, dtype: torch.dtype, budget: Budget, cluster: Cluster) -> None:
        self.module = module
        self.config = module.config.get_text_config()
        self.device: torch.device = module.device
        self.dtype = dtype
        self.head = Head(module.get_output_embeddings(), self.config)
        self.adapter = adapter
        self.version = 0
        self.plain_reason: str | None = None
        self.fused = self.flex = self.chunked_head = self.alone = False
        self.fused_update = True
        self.plain_inputs: Callable[[Tensor], dict[str, Any]] = lambda tokens: {"input_ids": tokens}
        self.placeholder: int | None = None
        self.triton: set[str] = set()
        self.forks: set[str] = set()
        self.keeps = self._swapped = False
        self.kept: KeptActivations | None = None
        self._fused_decoder: FusedDecoder | None = None
        self._fused_version: int | None = None
        self.cluster = cluster
        self.sharded = any(map(is_sliced, module.parameters()))
        self.graphs = self.device.type == "cuda" and not self.sharded  # Until a capture fails.
        self._idle = False
        if self.sharded:
            module.get_decoder().register_forward_pre_hook(self._call_others, prepend=True)
        self._own_attention = self._attention = self.config._attn_implementation
        self._sees = "text_config" in module.config.sub_configs  # Then the other parts keep their own attention.
        self.set_budget(budget)

    def set_budget(self, budget: Budget) -> None:
        self.budget = budget
        if budget.checkpointing and self.module.supports_gradient_checkpointing:
            enable = getattr(self.module, "activation_checkpointing_enable", None)  # The older name is deprecated.
            (enable or self.module.gradient_checkpointing_enable)({"use_reentrant": False})

    def within_memory(self, work: Callable[[], T]) -> T:
        """Do `work`, from its start again with half the budget each time memory runs out. The smaller budget stays."""
        while True:
            try:
                return work()
            except Exception as error:
                if not is_out_of_memory(error):
                    raise
            # Outside `except`, whose traceback holds the tensors of the failed attempt.
            if self.sharded:  # The other processes are in the middle of this pass.
                raise RunError("Out of memory. With compute.fsdp, lower compute.token_budget and resume.")
            if (smaller := self.budget.halved()) is None:
                raise RunError(
                    "Out of memory with one episode at a time. Lower grpo.max_episode_tokens or concurrency, "
                    "or set compute.load_in_4bit."
                )
            self.set_budget(smaller)
            self.forget_copies()
            gc.collect()
            empty_cache(self.device)

    def stepped(self) -> None:
        """Call it after each step of the optimizer."""
        self.version += 1
        if self.device.type == "mps":  # Its cache keeps a buffer for every shape, and each step has new shapes.
            empty_cache(self.device)

    def autocast(self) -> AbstractContextManager[Any]:
        return torch.autocast(self.device.type, self.dtype, enabled=self.dtype != torch.float32, cache_enabled=False)

    def prepare(self, *, tree: bool, training: bool) -> None:
        """Set the attention for the passes that follow. It must hold through their backward pass too."""
        attention = TREE_ATTENTION if tree else self._own_attention
        if attention != self._attention:
            self.module.set_attn_implementation({"text_config": attention} if self._sees else attention)
            self._attention = attention
        training &= self.budget.checkpointing  # Only that needs the mode, in which some routers add noise.
        if self.module.training != training:
            self.module.train(training)

    @contextmanager
    def inference(self) -> Iterator[None]:
        """For sampling, on any thread."""
        device = torch.cuda.device(self.device) if self.device.type == "cuda" else nullcontext()
        # FSDP and the fused path reuse their buffers in the update, where tensors made in inference mode are refused.
        with torch.no_grad() if self.sharded or self.fused else torch.inference_mode(), self.autocast(), device:
            yield

    def catch_up(self) -> None:
        """A sharded pass needs every process. One whose own are done makes empty ones until all are done."""
        while self.sharded and self.cluster.anyone(False):
            self.prepare(tree=False, training=torch.is_grad_enabled())
            self._idle = True
            with self.autocast():
                tokens = torch.zeros((1, 1), dtype=torch.long, device=self.device)
                hidden = self.module.get_decoder()(input_ids=tokens, use_cache=False).last_hidden_state
            self._idle = False
            if hidden.requires_grad:
                hidden.backward(torch.zeros_like(hidden))

    def _call_others(self, *_: object) -> None:
        if not self._idle:
            self.cluster.anyone(True)

    def inputs(self, tree: TokenTree, nodes: Sequence[int]) -> tuple[Tensor, Tensor]:
        """Their tokens and positions."""
        both = [[values[node] for node in nodes] for values in (tree.tokens, tree.positions)]
        tokens, positions = torch.tensor(both, device=self.device)
        return tokens, positions

    def own_decoder(self, tokens: Tensor, positions: Tensor, tree_pass: TreePass) -> Tensor:
        """tokens and positions [nodes] -> final hidden states [nodes, width], by the model's own layers."""
        arguments = {"input_ids": tokens[None], "position_ids": positions[None], "use_cache": False}
        return self.module.get_decoder()(**arguments, tree_pass=tree_pass).last_hidden_state[0]

    @torch.no_grad()
    def fused_decoder(self) -> FusedDecoder:
        """With the weights as they are now."""
        if self._fused_decoder is None:
            kernels = checked_kernels(built_library())
            if self.module.get_decoder().layers[0].self_attn.head_dim > WIDEST_HEAD:
                kernels = replace(kernels, attention=Attention)
            if 3 * sum(weight.nbytes for weight in self.module.parameters()) > free_bytes(self.device):
                kernels = replace(kernels, products=Products())  # These copy fewer of the weights.
            self._fused_decoder, self._fused_version = FusedDecoder(self.module, kernels), None
        if self._fused_version != self.version:
            self._fused_decoder.refresh()
            self._fused_version = self.version
        return self._fused_decoder

    def forget_copies(self) -> None:
        """Call it after changing a weight that does not train, or to free memory."""
        self._fused_decoder = self.kept = None

    def trains_fused(self) -> bool:
        return self.fused and self.fused_update and not (self.budget.checkpointing or self.flex)

    @contextmanager
    def keeping(self) -> Iterator[None]:
        """For sampling that an update will follow. Only if that gives the update the bits it would compute itself."""
        self.keeps = self.trains_fused() and self.fused_decoder().kernels.batch_invariant
        try:
            yield
        finally:
            self.keeps = False

    def reusable(self) -> KeptActivations | None:
        """What was kept, if these are the weights that computed it."""
        return self.kept if self.kept and self.kept.version == self.version and not self._swapped else None

    def trainable(self) -> dict[str, nn.Parameter]:
        return {name: weight for name, weight in self.module.named_parameters() if weight.requires_grad}

    def trains_slices(self) -> bool:
        """If so, a snapshot needs every process."""
        return self.sharded and self.adapter is None

    def snapshot(self) -> dict[str, Tensor]:
        """A copy, on the CPU, of the weights that training changes: under LoRA only the adapter."""
        return {name: joined(weight.detach()).to("cpu", copy=True) for name, weight in self.trainable().items()}

    def restore(self, weights: Mapping[str, Tensor]) -> None:
        self.assign(weights)
        self.version += 1

    @contextmanager
    def swapped(self, weights: Mapping[str, Tensor]) -> Iterator[None]:
        """Compute with an earlier snapshot, without gradients."""
        current, self._swapped = self.snapshot(), True
        try:
            self.assign(weights)
            with torch.no_grad():
                yield
        finally:
            self.assign(current)
            self._swapped = False

    @torch.no_grad()
    def assign(self, weights: Mapping[str, Tensor]) -> None:
        """For a while only: `version` stays."""
        self._fused_version = None
        for name, weight in self.trainable().items() if weights else ():
            weight.copy_(sliced_like(weights[name], weight))
