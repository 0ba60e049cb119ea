"""CUDA graphs on the CPU, with a stand-in that replays operations on the memory that they were recorded with."""

import asyncio
import weakref

import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from drillyard.core.background import wait_for
from drillyard.core.tokenset import FIRST_IMAGE_TOKEN, TokenSet
from drillyard.engine.model.adapters import CastAdapter
from drillyard.engine.model.backends.tree import TreeBackend
from drillyard.engine.model.sample import Sample
from drillyard.engine.samplers.base import Request, Sampling
from drillyard.engine.samplers.graphs import FixedPass, Graphs
from drillyard.engine.samplers.local import LocalSampler
from tests.engine.samplers.test_local import gap, samples_of
from tests.tiny import load

# These make the host wait for the device, or copy from the host.
WAITS = {"_local_scalar_dense", "item", "is_nonzero", "nonzero", "masked_select", "equal", "lift_fresh"}


class Recording(TorchDispatchMode):
    """As a graph does, it runs no Python again and keeps no tensor alive. Unlike one, it notices freed memory."""

    def __init__(self):
        super().__init__()
        self.operations, self.made, self.replays, self.finished = [], {}, 0, 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        assert function.__name__.partition(".")[0] not in WAITS
        given = tree_map_only(torch.Tensor, self._address, (args, kwargs or {}))
        # A capture computes nothing, so it must leave the store as it was.
        result = args[0] if function._schema.is_mutable else function(*args, **(kwargs or {}))
        made = [each for each in tree_leaves(result) if torch.is_tensor(each)]
        self.operations.append((function, given, [id(each) for each in made]))
        self.made |= {id(each): each for each in made if not function._schema.is_mutable and each is not args[0]}
        return result

    def _address(self, tensor):
        if (key := id(tensor)) in self.made:
            return Address(lambda values: values[key])
        memory, dtype = StorageWeakRef(tensor.untyped_storage()), tensor.dtype
        layout = tensor.storage_offset(), tensor.shape, tensor.stride()

        def read(_):
            assert not memory.expired(), "a tensor has moved since the capture"
            return torch.empty(0, dtype=dtype).set_(torch.UntypedStorage._new_with_weak_ptr(memory.cdata), *layout)

        return Address(read)

    def replay(self):
        self.replays, self.made, values = self.replays + 1, {}, {}
        with torch.autocast("cpu", enabled=False):
            for function, given, made in self.operations:
                args, kwargs = tree_map_only(Address, lambda address: address.read(values), given)
                values.update(zip(made, filter(torch.is_tensor, tree_leaves(function(*args, **kwargs))), strict=True))
        self.finished += 1


class Address:
    def __init__(self, read):
        self.read = read


@pytest.fixture
def graphs(monkeypatch):
    """Each that has been captured."""
    captured = []

    def capture(_, compute):
        with Recording() as recording:
            compute()
        captured.append(recording)
        return recording.replay

    monkeypatch.setattr(Graphs, "capture", capture)
    yield captured
    # The sampler tries a failed pass again with a new store, which would hide the fault.
    assert all(graph.finished == graph.replays for graph in captured)


def as_on_a_gpu(folder, **options):
    model = load(folder, path="plain", **options)  # With no packed weights, whose C products cannot be recorded.
    model.backend = TreeBackend()
    return model, LocalSampler(model, "bursts")


def change_weights(model):
    model.restore({name: -2 * weight.flip(0) for name, weight in model.snapshot().items()})


class EvenTokens:
    """A grammar that also forces two tokens after each multiple of 4."""

    forced = 0

    def allowed(self, guesses=()):
        return [TokenSet.of([51] if self.forced else range(20, 120, 2))]

    def take(self, token, room):
        self.forced = self.forced - 1 if self.forced else 2 * (token % 4 == 0)
        return token


def one_turn(sampler, options):
    """As `converse` returns, for a request with each of the `options`."""
    shared = {"tokens": list(range(30, 100)), "max_tokens": 16, "stop_ids": set(), "sampling": Sampling()}

    async def one(seed, own):
        request = Request(seed=seed, **shared | own)
        done = await sampler.sample(request)
        tokens = (*request.tokens, *done.tokens)
        targets = tuple(range(len(request.tokens), len(tokens)))
        return Sample(tokens=tokens, targets=targets, allowed=done.allowed), done.logprobs

    async def together():
        return await asyncio.gather(*(one(seed, own) for seed, own in enumerate(options)))

    return wait_for(together())


def held_to_even_tokens(sampler):
    return one_turn(sampler, [{"constraint": EvenTokens()} for _ in range(3)])


def with_mixed_settings(sampler):
    return one_turn(sampler, [{"sampling": Sampling(top_k=k)} for k in (0, 5, 50)])


def in_bursts(sampler):
    return one_turn(sampler, [{}] * 3)


@pytest.mark.parametrize("family", ["llama", "qwen3", "gemma2"])
@pytest.mark.parametrize("play", [in_bursts, held_to_even_tokens, with_mixed_settings])
def test_the_decoder_is_replayed_and_samples_what_single_tokens_do(tiny, graphs, family, play):
    model, sampler = as_on_a_gpu(tiny(family))
    played = play(sampler)
    assert sum(graph.replays for graph in graphs) >= 6
    assert samples_of(played) == samples_of(play(LocalSampler(model, "single"))) and gap(model, played) < 1e-4


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_one_graph_serves_new_and_swapped_weights(tiny, graphs, dtype):
    model, sampler = as_on_a_gpu(tiny("qwen3"), dtype=dtype)
    first, weights = in_bursts(sampler), model.snapshot()
    sampler.release()
    change_weights(model)
    second = in_bursts(sampler)
    with model.swapped(weights):
        assert in_bursts(sampler) == first != second
    assert in_bursts(sampler) == second and len(graphs) == 1
    assert in_bursts(LocalSampler(model, "bursts")) == second


def test_a_store_that_grows_gets_new_graphs(tiny, graphs):
    def grow(sampler):
        in_bursts(sampler)
        return one_turn(sampler, [{"tokens": [n] * 100, "max_tokens": 1} for n in range(14)]) + in_bursts(sampler)

    model, sampler = as_on_a_gpu(tiny())
    assert gap(model, grow(sampler)) < 1e-4 and len(graphs) == 2
    assert graphs[0].finished == graphs[0].replays
    with pytest.raises(AssertionError, match="has moved"), model.inference():
        graphs.pop(0).replay()


def test_what_overflowed_in_one_step_does_not_reach_the_next(tiny, graphs):
    model, sampler = as_on_a_gpu(tiny())
    first = in_bursts(sampler)
    sampler.release()
    with model.inference():
        model.kept_graphs.cache.store[0].fill_(torch.nan)
    assert in_bursts(sampler) == first


def test_an_image_is_not_replayed_by_a_graph_that_was_captured_before_it(tiny, graphs):
    model, sampler = as_on_a_gpu(tiny())
    in_bursts(sampler)
    model.module.get_input_embeddings().register_forward_pre_hook(lambda _, given: given[0] % FIRST_IMAGE_TOKEN)
    image = [{"tokens": [30, FIRST_IMAGE_TOKEN + 5, 31], "max_tokens": 2}]
    assert samples_of(one_turn(sampler, image)) == samples_of(one_turn(LocalSampler(model, "single"), image))


def test_an_update_that_lacks_memory_takes_the_graphs_before_its_budget_shrinks(tiny, graphs):
    model, sampler = as_on_a_gpu(tiny())
    first, budget = in_bursts(sampler), model.budget
    sampler.release()
    store = weakref.ref(model.kept_graphs.cache.store)

    def update():
        if store():
            raise torch.OutOfMemoryError

    model.within_memory(update)
    assert model.budget == budget and in_bursts(sampler) == first
    sampler.release()
    assert model.kept_graphs is None


def test_sampling_that_lacks_memory_starts_again_with_a_new_store(tiny, graphs, monkeypatch):
    model, sampler = as_on_a_gpu(tiny())
    first, budget, run, stores = in_bursts(sampler), model.budget, FixedPass.run, []
    sampler.release()
    stores.append(weakref.ref(model.kept_graphs.cache.store))

    def failing(*arguments):
        if stores[0]():
            raise torch.OutOfMemoryError
        run(*arguments)

    monkeypatch.setattr(FixedPass, "run", failing)
    assert samples_of(in_bursts(sampler)) == samples_of(first) and model.budget == budget.halved()


def test_nothing_is_kept_when_all_weights_train(tiny, graphs):
    model, sampler = as_on_a_gpu(tiny(), rank=0)
    in_bursts(sampler)
    sampler.release()
    assert graphs and model.kept_graphs is None


@pytest.mark.parametrize(("family", "options"), [("qwen3", {}), ("gpt2", {}), ("llama", {"load_in_4bit": True})])
def test_the_cast_adapter_gives_the_same_bits_and_spares_its_casts(tiny, graphs, monkeypatch, family, options):
    model, sampler = as_on_a_gpu(tiny(family), dtype="bfloat16", **options)
    played = in_bursts(sampler)
    assert {weight.dtype for weight in model.trainable().values()} == {torch.float32}
    monkeypatch.setattr(CastAdapter, "_copied", lambda _, decoder: decoder)
    assert in_bursts(LocalSampler(model, "bursts")) == played
    cast, plain = graphs
    assert len(plain.operations) - len(cast.operations) >= len(model.trainable())
