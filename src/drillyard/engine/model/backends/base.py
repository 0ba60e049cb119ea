"""What the trainer and the samplers ask of a backend."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

from torch import Tensor

from drillyard.engine.kernels.head import Head
from drillyard.engine.model.prefix import SharedPrefix
from drillyard.engine.model.sample import Sample

if TYPE_CHECKING:
    from drillyard.engine.model.language_model import LanguageModel


@dataclass(frozen=True, kw_only=True)
class Hidden:
    """`head` turns `states` [nodes, width] into logits. `rows[i][j]` is the node that predicts sample i's target j."""

    states: Tensor
    rows: Sequence[Sequence[int]]
    head: Head


@dataclass(frozen=True, kw_only=True)
class Backend(ABC):
    """A way to run a model. Its fields are the fast paths that agreed with their twins at load."""

    name: ClassVar[str]

    @abstractmethod
    def split(self, model: "LanguageModel", samples: Sequence[Sample], budget: int) -> list[list[int]]:
        """Indices of the samples of each pass. A pass holds at most `budget` tokens, or one sample that is longer."""

    @abstractmethod
    def hidden(self, model: "LanguageModel", samples: Sequence[Sample], prefix: SharedPrefix | None = None) -> Hidden:
        """The final hidden states of one pass."""

    @abstractmethod
    def fast_paths(self, model: "LanguageModel") -> list[str]:
        """The names of those in use."""

    def describe(self, model: "LanguageModel") -> str:
        return f"{self.name}: {', '.join(self.fast_paths(model)) or 'no fast path'}"

    def shared_prefix(self, model: "LanguageModel", samples: Sequence[Sample]) -> SharedPrefix | None:
        """What all the passes of a step have in common, computed once."""
        return None

    def head_kernel(self, model: "LanguageModel") -> Callable[..., Tensor] | None:
        """A faster `Head.logprobs` for rows that range over most of the vocabulary."""
        return None

    def keeping(self, model: "LanguageModel") -> AbstractContextManager[None]:
        """For sampling that an update will follow, which may then reuse the sampler's activations."""
        return nullcontext()

    def drop_kept(self) -> None:  # noqa: B027
        """Call it after that update."""

    def drop_copies(self) -> None:  # noqa: B027
        """Call it after changing a weight that does not train, or to free memory."""
