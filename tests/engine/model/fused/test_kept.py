"""The update on activations that sampling kept. Its twin is the same update with none."""

from dataclasses import replace

import pytest
import torch

import drillyard
from drillyard.engine.kernels.cpu import built_library
from drillyard.engine.model.fused.decoder import FusedDecoder
from drillyard.engine.model.passes import plain_logprobs
from drillyard.engine.samplers.local import LocalSampler
from drillyard.training.optimizer import Optimizer
from tests.engine.model.fused.test_trainer import in_passes, recomputed
from tests.engine.samplers.test_local import converse, samples_of
from tests.tiny import load, take_gradient, torch_threads

pytestmark = pytest.mark.skipif(built_library() is None, reason="only the C kernels are the same in any batch")


@pytest.fixture
def computed(monkeypatch):
    """The nodes of each forward pass."""
    counts, forward = [], FusedDecoder.forward
    monkeypatch.setattr(FusedDecoder, "forward", lambda *given: counts.append(len(given[2])) or forward(*given))
    return counts


def played(model):
    sampler = LocalSampler(model)
    with model.backend.keeping(model):
        samples = samples_of(converse(sampler, range(12), length=24, stops=frozenset(range(8))))
    sampler.release()
    return samples


def update(model, samples, computed):
    computed.clear()
    return in_passes(model, samples), take_gradient(model), sum(computed)


@pytest.mark.parametrize(
    ("budget", "reused"),
    [({}, "all"), ({"tokens": 200}, "all"), ({"kept_bytes": 200_000}, "some"), ({"cache_tokens": 400}, "some")],
)
@pytest.mark.parametrize(("family", "rank"), [("llama", 4), ("qwen3", 0), ("mistral", 4)])
def test_kept_activations_spare_the_forward_pass_and_change_no_bit(tiny, computed, family, rank, budget, reused):
    model = load(tiny(family), rank)
    model.set_budget(replace(model.budget, **budget))
    with torch_threads(2):
        samples = played(model)
        *kept, spent = update(model, samples, computed)
        model.backend.drop_kept()
        *again, whole = update(model, samples, computed)
    assert all(map(torch.equal, kept, again))
    assert spent == 0 < whole if reused == "all" else 0 < spent < whole


def test_the_less_may_be_kept_the_more_is_recomputed_and_no_bit_changes(tiny, computed, monkeypatch):
    model, rows, found, counts = load(tiny("qwen3")), recomputed(monkeypatch), [], []
    needed, optional = (4 * model.config.num_hidden_layers * n for n in model.backend.decoder(model).layout.kept)
    played(model)
    nodes = model.backend.workspace.kept.lease.end
    for share in (1.1, 0.5, 0):
        model.set_budget(replace(model.budget, kept_bytes=int(nodes * (1.1 * needed + share * optional))))
        samples = played(model)
        rows.clear()
        *result, spent = update(model, samples, computed)
        assert spent == 0
        found, counts = [*found, result], [*counts, sum(rows)]
    assert 0 == counts[0] < counts[1] < counts[2]
    assert all(all(map(torch.equal, result, found[0])) for result in found)


def test_only_tokens_that_sampling_never_reached_are_computed(tiny, computed):
    model = load(tiny())
    first, *others = played(model)
    longer = replace(first, tokens=(*first.tokens, 9), targets=(*first.targets, len(first.tokens)), allowed=())
    *kept, spent = update(model, [longer, *others], computed)
    model.backend.drop_kept()
    assert spent == 5 and all(map(torch.equal, kept, update(model, [longer, *others], computed)[:2]))


def test_other_weights_never_meet_them(tiny, computed):
    model = load(tiny())
    samples, others = played(model), {name: -weight.flip(0) for name, weight in model.snapshot().items()}

    def gap():
        with torch.no_grad():
            return (in_passes(model, samples) - plain_logprobs(model, samples, 1.0)).abs().max()

    with model.swapped(others):
        assert gap() < 1e-4
    assert update(model, samples, computed)[2] == 0
    with torch.no_grad():
        for name, weight in model.trainable().items():  # As an optimizer does.
            weight.copy_(others[name])
    model.stepped()
    assert gap() < 1e-4


@pytest.mark.parametrize(("iterations", "wanted"), [(1, [False]), (2, [False, True])])
def test_a_grpo_update_has_no_forward_pass_until_it_is_off_policy(
    tiny, tmp_path, monkeypatch, computed, iterations, wanted
):
    forwards, real = [], Optimizer.update

    def watched(*given):
        computed.clear()
        metrics = real(*given)
        forwards.append(bool(computed))
        return metrics

    monkeypatch.setattr(Optimizer, "update", watched)
    grpo = {"steps": 2, "tasks_per_step": 2, "max_turn_tokens": 8, "num_iterations": iterations}
    drillyard.train(
        model=tiny(), env="tests.toys:Letters", warmup={"steps": 0}, grpo=grpo, eval={"episodes": 0}, out=tmp_path
    )
    assert forwards == 2 * wanted
