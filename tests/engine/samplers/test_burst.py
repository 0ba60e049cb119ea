"""The accelerator's way of decoding, run on the CPU. Only a GPU can test the capture of a graph."""

import pytest
from torch.utils._python_dispatch import TorchDispatchMode

from drillyard.engine.model.backends.tree import TreeBackend
from drillyard.engine.samplers.base import Sampling
from drillyard.engine.samplers.burst import Step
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


@pytest.mark.parametrize("family", ["llama", "qwen3", "gemma2"])
def test_a_step_never_waits_for_the_device_and_is_the_same_each_time(tiny, monkeypatch, family):
    """What a CUDA graph needs: no value read by the host, no tensor made there, and the same operations."""
    model, compute, steps = load(tiny(family)), Step.compute, []
    model.backend = TreeBackend()

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            steps[-1].append((function.__name__.partition(".")[0], getattr(result, "shape", None)))
            return result

    def watched(step):
        steps.append([])
        with Watch():
            compute(step)

    monkeypatch.setattr(Step, "compute", watched)
    converse(LocalSampler(model, "bursts"), range(3), Sampling(top_k=50, top_p=0.9), turns=2)
    assert len(steps) >= 16 and all(step == steps[0] for step in steps)
    waits = {"_local_scalar_dense", "item", "is_nonzero", "nonzero", "masked_select", "equal", "lift_fresh"}
    assert not waits & {name for name, _ in steps[0]}
