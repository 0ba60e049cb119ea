"""Preference accuracy, for a run with no environment."""

from collections.abc import Callable, Sequence
from typing import cast

from drillyard.core.episode import Episode, Message, Outcome, Reply, Score, Task, Turn, text_of
from drillyard.core.errors import InputError
from drillyard.core.seeds import derive
from drillyard.engine.model.language_model import LanguageModel
from drillyard.evaluation.held_out import Played
from drillyard.interop.datasets import canonical
from drillyard.training.dpo import Reference, preferred, summed_logprobs
from drillyard.training.pair_batches import Tokenized
from drillyard.training.pairs import Pair


class HeldOutPairs:
    """A pair is shown as an episode, whose reward is its margin over the model as it is when this is made."""

    def __init__(self, model: LanguageModel, pairs: Sequence[tuple[Pair, Tokenized]], beta: float) -> None:
        if not pairs:
            raise InputError("Every held-out pair is empty, the same on both sides, or too long. Give dpo.eval_data.")
        self._model, self._pairs, self._beta = model, pairs, beta
        self._reference = Reference(model)

    def __len__(self) -> int:
        return len(self._pairs)

    def modes(self) -> list[str]:
        return [""]

    def play(self, mode: str, on_episode: Callable[[Episode], None]) -> Played:
        samples = [sample for _, sides in self._pairs for sample in sides]
        before = self._reference(samples)
        now = summed_logprobs(self._model, samples) if self._model.version else before
        ratios = [new - old for new, old in zip(now, before, strict=True)]
        margins = [self._beta * (won - lost) for won, lost in zip(ratios[::2], ratios[1::2], strict=True)]
        return Played(episodes=[_episode(pair, margin) for (pair, _), margin in zip(self._pairs, margins, strict=True)])


def _episode(pair: Pair, margin: float) -> Episode:
    def text(part: str | Sequence[Message]) -> str:
        return part if isinstance(part, str) else "\n".join(text_of(m) + str(m.get("tool_calls", "")) for m in part)

    name, prompt = derive(canonical([pair.prompt, pair.chosen, pair.rejected])), derive(canonical(pair.prompt))
    return Episode(
        task=Task(id=f"pair-{name:x}", split="eval", cluster=f"prompt-{prompt:x}"),
        outcome=Outcome.FINISHED,
        opening=({"role": "user", "content": text(pair.prompt)},),
        turns=tuple(Turn(reply=Reply(text=f"{side}: {text(getattr(pair, side))}")) for side in ("chosen", "rejected")),
        score=Score(reward=margin, solved=cast(bool, preferred(margin))),  # A tie counts half.
    )
