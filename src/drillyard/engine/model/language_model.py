"""A loaded model: its weights, its memory budget, and the backend that runs it."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, Self, TypeVar

import torch
from torch import Tensor, nn

from drillyard.core.errors import RunError
from drillyard.engine.cluster import Cluster
from drillyard.engine.kernels.head import Head
from drillyard.engine.model.attention import TREE_ATTENTION, TreePass
from drillyard.engine.model.backends.base import Backend
from drillyard.engine.model.memory import Budget, empty_cache, free_unused, is_out_of_memory
from drillyard.engine.model.sharding import is_sliced, joined, sliced_like
from drillyard.engine.tree import TokenTree

T = TypeVar("T")


class LanguageModel:
    """`module` is transformers' causal model, with any LoRA layers in place, and `adapter` is peft's handle on them.

    `version` counts the updates. `weights_id` stands for the weights as they are now, even while others are swapped in.
    Between steps the sampler leaves its CUDA graphs and their KV cache in `kept_graphs`, which anyone may drop.
    """

    def __init__(
        self,
        module: Any,
        *,
        adapter: Any,
        dtype: torch.dtype,
        budget: Budget,
        cluster: Cluster,
        choose: Callable[[Self], Backend],
    ) -> None:
        self.module = module
        self.config = module.config.get_text_config()
        self.device: torch.device = module.device
        self.dtype = dtype
        self.head = Head(module.get_output_embeddings(), self.config)
        self.adapter = adapter
        self.version, self.weights_id = 0, object()
        self.kept_graphs: Any = None
        self.keeps_graphs = adapter is not None  # The budget has no room for them beside all weights' gradients.
        self.cluster = cluster
        self.sharded = any(map(is_sliced, module.parameters()))
        self._idle = False
        if self.sharded:
            module.get_decoder().register_forward_pre_hook(self._call_others, prepend=True)
        self._own_attention = self._attention = self.config._attn_implementation
        self._sees = "text_config" in module.config.sub_configs  # Then the other parts keep their own attention.
        self.set_budget(budget)
        self.backend = choose(self)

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
            if self.kept_graphs:  # That may be enough. Kept again, they would fail every update once.
                self.kept_graphs, self.keeps_graphs = None, False
            elif smaller := self.budget.halved():
                self.set_budget(smaller)
            else:
                raise RunError(
                    "Out of memory with one episode at a time. Lower grpo.max_episode_tokens or concurrency, "
                    "or set compute.load_in_4bit."
                )
            self.backend.drop_copies()
            free_unused(self.device)

    def stepped(self) -> None:
        """Call it after each step of the optimizer."""
        self.version, self.weights_id = self.version + 1, object()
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
    def inference(self, *, inference_mode: bool = True) -> Iterator[None]:
        """For sampling, on any thread."""
        device = torch.cuda.device(self.device) if self.device.type == "cuda" else nullcontext()
        # FSDP and the fused backend reuse their buffers in the update, which refuses tensors of inference mode.
        with (
            torch.inference_mode() if inference_mode and not self.sharded else torch.no_grad(),
            self.autocast(),
            device,
        ):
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

    def own_decoder(self, tokens: Tensor, positions: Tensor, tree_pass: TreePass, decoder: Any = None) -> Tensor:
        """tokens and positions [nodes] -> final hidden states [nodes, width], by the model's own layers."""
        arguments = {"input_ids": tokens[None], "position_ids": positions[None], "use_cache": False}
        return (decoder or self.module.get_decoder())(**arguments, tree_pass=tree_pass).last_hidden_state[0]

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
        current, own_id = self.snapshot(), self.weights_id
        try:
            self.assign(weights)
            with torch.no_grad():
                yield
        finally:
            self.assign(current)
            self.weights_id = own_id

    @torch.no_grad()
    def assign(self, weights: Mapping[str, Tensor]) -> None:
        """For a while only: `version` stays."""
        self.weights_id = object()
        for name, weight in self.trainable().items() if weights else ():
            weight.copy_(sliced_like(weights[name], weight))
