"""The accelerator's way of decoding, run on the CPU."""

import pytest

from drillyard.engine.model.backends.tree import TreeBackend
from drillyard.engine.samplers.base import Sampling
from drillyard.engine.samplers.local import LocalSampler
from tests.engine.samplers.test_local import converse, draws, gap, samples_of
from tests.tiny import FAMILIES, load, save_tiny


@pytest.mark.parametrize("family", sorted(set(FAMILIES) - {"lfm2"}))
def test_bursts_sample_the_same_tokens_with_the_models_own_log_probs(tiny, family):
    model, sampling = load(tiny(family)), Sampling(temperature=0.8, top_p=0.95)
    model.backend = TreeBackend()  # As on a GPU.
    bursts, single = (converse(LocalSampler(model, way), range(5), sampling, length=19) for way in ("bursts", "single"))
    assert draws(bursts) == draws(single)
    assert gap(model, bursts, 0.8) < 1e-4


def test_a_burst_stays_within_the_models_positions(tmp_path):
    model = load(save_tiny(tmp_path, "gpt2", n_positions=36 + 11))
    played = converse(LocalSampler(model, "bursts"), range(9), turns=1, length=11, stops=frozenset())
    assert {len(sample.tokens) for sample in samples_of(played)} == {36 + 11 + 4} and gap(model, played) < 1e-4
