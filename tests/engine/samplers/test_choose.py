import pytest
import torch

from drillyard.core.errors import RunError
from drillyard.core.tokenset import TokenSet
from drillyard.engine.samplers.base import Sampling
from drillyard.engine.samplers.choose import choose

# Far apart, so that they fall in different slices of the vocabulary as well as in the same one.
TOKENS, MASS = [3, 7, 300, 699], torch.tensor([0.5, 0.25, 0.15, 0.1])
DRAWS = 8000


def logits():
    values = torch.full((1, 700), -torch.inf)
    values[0, TOKENS] = MASS.log()
    return values


@pytest.mark.parametrize("by_position", [False, True])
@pytest.mark.parametrize(
    ("sampling", "weights"),
    [
        (Sampling(), MASS),
        (Sampling(temperature=0.5), MASS**2),
        (Sampling(temperature=0), torch.tensor([1.0, 0, 0, 0])),
        (Sampling(top_k=2), MASS * torch.tensor([1, 1, 0, 0])),
        (Sampling(top_p=0.8), MASS * torch.tensor([1, 1, 1, 0])),
        (Sampling(top_k=3, top_p=0.8), MASS * torch.tensor([1, 1, 0, 0])),
    ],
)
def test_tokens_come_as_often_as_they_should(sampling, weights, by_position):
    seeds, positions = ([5] * DRAWS, range(DRAWS)) if by_position else (range(DRAWS), [5] * DRAWS)
    tokens, _, sets = choose(logits(), [0] * DRAWS, seeds, positions, [sampling] * DRAWS)
    assert set(tokens) == {token for token, weight in zip(TOKENS, weights, strict=True) if weight}
    assert set(sets[0].ids()) == set(tokens) if sampling.truncates else sets[0] is None
    assert [tokens.count(token) / DRAWS for token in TOKENS] == pytest.approx(weights / weights.sum(), abs=0.02)


def test_log_probs_are_at_the_temperature_over_what_the_mask_and_then_truncation_leave():
    sampling, allowed = Sampling(temperature=0.5, top_k=2), TokenSet.of(TOKENS[1:])
    tokens, logprobs, sets = choose(logits(), [0] * 50, range(50), [1] * 50, [sampling] * 50, [allowed])
    wanted = (MASS[1:3] ** 2 / (MASS[1:3] ** 2).sum()).log().tolist()
    assert dict(zip(tokens, logprobs, strict=True)) == pytest.approx({7: wanted[0], 300: wanted[1]})
    assert set(sets) == {TokenSet.of([7, 300])}


def test_logits_that_are_not_finite_stop_the_run():
    with pytest.raises(RunError, match="not finite"):
        choose(logits() * torch.nan, [0], [1], [1], [Sampling()])
