from dataclasses import replace
from random import Random

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from drillyard.engine.model.backends.tree import TreeBackend
from drillyard.engine.model.flex import FlexPass
from drillyard.engine.model.passes import joined_logprobs, passes, plain_logprobs
from drillyard.engine.model.sample import Sample, split_samples
from drillyard.engine.tree import Span, TokenTree, new_positions
from tests.tiny import FAMILIES, load, relative, save_tiny, take_gradient, torch_threads

NAMES = ("q", "k", "v", "o", "gate", "up", "down")


def random_tree(seed, count=9, longest=40):
    """Samples that branch off each other anywhere, with repeats and with one a prefix of another."""
    rng, sequences = Random(seed), [()]
    for _ in range(count):
        stem = rng.choice(sequences)
        sequences.append(stem[: rng.randint(0, len(stem))] + tuple(rng.choices(range(200), k=rng.randint(2, longest))))
    sequences += [sequences[-1], sequences[-2][:2]]
    return [
        Sample(tokens=tokens, targets=tuple(sorted(rng.sample(range(1, len(tokens)), rng.randint(1, len(tokens) - 1)))))
        for tokens in sequences[1:]
    ]


def loss_and_gradient(model, logprobs_of, samples, temperature):
    logprobs = logprobs_of(model, samples, temperature)
    weights = 0.5 + torch.randn(len(logprobs), generator=torch.Generator().manual_seed(0))
    loss = (logprobs * weights.to(logprobs.device)).mean()
    loss.backward()
    return logprobs.detach(), loss.item(), take_gradient(model)


def assert_passes_agree(model, samples, temperature=1.0):
    fast, plain = (loss_and_gradient(model, way, samples, temperature) for way in (joined_logprobs, plain_logprobs))
    assert (fast[0] - plain[0]).abs().max() < 1e-4
    assert fast[1] == pytest.approx(plain[1], rel=1e-4)
    assert plain[2].norm() > 0 and relative(fast[2], plain[2]) < 1e-4


@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize("rank", [0, 4])
@pytest.mark.parametrize("family", ["llama", "qwen2", "qwen3"])
def test_tree_and_plain_agree_on_loss_and_gradients(tiny, family, rank, checkpointing):
    model = load(tiny(family), rank, gradient_checkpointing=checkpointing, head_chunk=7)
    assert model.backend.name != "plain"
    model.backend = TreeBackend()
    layer, runs = model.module.get_decoder().layers[0], []
    layer.mlp.register_forward_pre_hook(lambda *_: runs.append(1))
    for seed in range(3):
        assert_passes_agree(model, random_tree(seed), temperature=(1.0, 0.7, 1.3)[seed])
    assert_passes_agree(model, random_tree(3, count=4, longest=450))
    assert len(runs) == (16 if checkpointing else 8)


@pytest.mark.parametrize("native", [True, False])
@pytest.mark.parametrize("rank", [0, 4])
@pytest.mark.parametrize("family", ["llama", "mistral", "qwen2", "qwen3"])
def test_fused_and_plain_agree_on_loss_and_gradients(tiny, family, rank, native, monkeypatch):
    if not native:
        monkeypatch.setattr("drillyard.engine.model.fused.decoder.built_library", lambda: None)
    model, generator = load(tiny(family), rank), torch.Generator().manual_seed(2)
    for weight in model.module.parameters():  # Norms start at 1 and biases at 0, which would hide a slip in either.
        if weight.ndim == 1:
            weight.data += 0.3 * torch.randn(weight.shape, generator=generator)
    model.backend.drop_copies()
    assert model.backend.backward
    for seed in range(3):
        assert_passes_agree(model, random_tree(seed), temperature=(1.0, 0.7, 1.3)[seed])
    assert_passes_agree(model, random_tree(3, count=4, longest=450))


@pytest.mark.parametrize("targets", [["q_proj", "v_proj"], [f"{name}_proj" for name in NAMES] + ["lm_head"]])
def test_an_adapter_on_fewer_or_more_layers_trains_fused(tiny, targets):
    model = load(tiny(), target_modules=targets)
    assert model.backend.backward
    assert_passes_agree(model, random_tree(0))


def test_a_fused_pass_that_disagrees_is_not_used(tiny, monkeypatch):
    monkeypatch.setattr("drillyard.engine.model.fused.layer.new_positions", lambda spans: 0 * new_positions(spans))
    with pytest.warns(UserWarning, match="fused pass differs"):
        assert load(tiny()).backend.name == "tree"


@pytest.mark.parametrize("family", sorted(set(FAMILIES) - {"llama", "qwen2", "qwen3", "lfm2"}))
def test_windows_soft_caps_and_logit_scales_match_the_models_own_logits(tiny, family):
    model = load(tiny(family))
    assert model.backend.name != "plain"
    assert_passes_agree(model, random_tree(0))


def test_plain_log_probs_are_those_of_one_unpadded_sequence(tiny):
    model, samples = load(tiny()), random_tree(1)
    expected = []
    for sample in samples:
        logprobs = model.module(torch.tensor([sample.tokens])).logits[0].log_softmax(-1)
        expected += [logprobs[target - 1, sample.tokens[target]].item() for target in sample.targets]
    assert plain_logprobs(model, samples, 1.0).tolist() == pytest.approx(expected, abs=1e-4)


def test_a_model_with_convolutions_takes_the_plain_path(tiny):
    model = load(tiny("lfm2"))
    assert "conv" in model.backend.reason
    assert sorted(index for part in passes(model, random_tree(0)) for index in part) == list(range(11))


def test_a_model_whose_tree_pass_disagrees_takes_the_plain_path(tmp_path):
    # Llama ignores this key, and our head obeys it.
    assert "differs" in load(save_tiny(tmp_path, logit_scale=0.5)).backend.reason


def test_full_logits_never_exist_forward_or_backward(tmp_path):
    vocabulary, chunk, rows = 5003, 8, []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            if isinstance(result, torch.Tensor) and result.numel() % vocabulary == 0 and 32 not in result.shape:
                rows.append(result.numel() // vocabulary)
            return result

    model, kept = load(save_tiny(tmp_path, vocab_size=vocabulary), head_chunk=chunk), []

    model.backend = TreeBackend()

    def keep(tensor):
        kept.append(tensor.shape)
        return tensor

    with Watch():
        with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
            logprobs = joined_logprobs(model, random_tree(0, count=30), 1.0)
        logprobs.sum().backward()
    assert len(logprobs) > 10 * chunk and max(rows) == chunk
    assert kept and not any(vocabulary in shape for shape in kept)


def test_the_frozen_head_sweeps_the_vocabulary_in_tiles(tmp_path):
    model = load(save_tiny(tmp_path, vocab_size=5003))
    with torch.profiler.profile(record_shapes=True) as profile:
        joined_logprobs(model, random_tree(0), 1.0).sum().backward()
    shapes = {tuple(shape) for event in profile.events() for shape in event.input_shapes if 5003 in shape}
    assert shapes == {(5003, 32)}
    model.module.zero_grad()
    assert_passes_agree(model, random_tree(0))


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize("family", ["qwen3", "gemma2"])
def test_flex_attention_sees_what_the_models_own_does(tiny, family):
    # Forward only, which is all that torch has on a CPU. tests/test_gpu.py has the gradient.
    model, samples = load(tiny(family)), random_tree(3, count=7, longest=150)
    model.backend = TreeBackend(flex=True)
    with torch.no_grad():
        assert (joined_logprobs(model, samples, 1.0) - plain_logprobs(model, samples, 1.0)).abs().max() < 1e-4


def test_flex_attention_skips_no_tile_that_it_needs():
    # Uncompiled, it ignores which tiles are listed, so the test above cannot tell.
    tree, spans, paths = TokenTree(), [], []
    for tokens in sorted(sample.inputs for sample in random_tree(5, count=12, longest=300)):
        paths.append([])
        if count := tree.extend(paths[-1], tokens):
            spans.append(Span(path=np.array(paths[-1]), count=count))
    needed = {(node // 128, key // 128) for path in paths for node in path for key in path if key <= node}
    listed = FlexPass(spans, torch.device("cpu"))._mask(None).to_dense()[0, 0]
    assert needed == set(map(tuple, listed.nonzero().tolist())) and len(needed) < listed.numel() / 3


def test_each_distinct_token_is_computed_once(tiny):
    model, samples, fed = load(tiny()), random_tree(2), []
    model.module.get_input_embeddings().register_forward_hook(lambda _, inputs, __: fed.append(inputs[0].numel()))
    list(passes(model, samples))
    assert fed == [len({sample.inputs[: end + 1] for sample in samples for end in range(len(sample.inputs))})]


@pytest.mark.parametrize("budget", [1, 30, 100])
def test_a_pass_stays_within_its_budget_unless_one_sample_exceeds_it(budget):
    samples = random_tree(4, count=20)
    groups = split_samples(samples, budget, shared=True)
    assert sorted(index for group in groups for index in group) == list(range(len(samples)))
    for group in groups:
        nodes = {samples[i].inputs[: end + 1] for i in group for end in range(len(samples[i].inputs))}
        assert len(nodes) <= budget or len(group) == 1


def with_system_prompt(samples, length=50):
    prompt = tuple(Random(9).choices(range(200), k=length))
    return [Sample(tokens=prompt + s.tokens, targets=tuple(length + t for t in s.targets)) for s in samples]


@pytest.mark.parametrize("threads", [1, 3, 4])
@pytest.mark.parametrize("options", [{}, {"rank": 0}, {"target_modules": ["down_proj"]}])
def test_a_prefix_of_every_sample_is_computed_once_for_all_passes(tiny, options, threads):
    model, fed = load(tiny("mistral" if threads == 1 else "qwen3"), token_budget=110, **options), []
    samples = with_system_prompt(random_tree(0))
    plain_logprobs(model, samples, 1.0).sum().backward()
    wanted = take_gradient(model)
    model.module.get_input_embeddings().register_forward_hook(lambda _, inputs, __: fed.append(inputs[0].numel()))
    with torch_threads(threads):  # The fused pass divides its work by this.
        for part in passes(model, samples):
            torch.cat([scores.logprobs for scores in part.values()]).sum().backward()
    assert relative(take_gradient(model), wanted) < 1e-4
    assert fed[0] == 50 and len(fed) >= 3 and max(fed[1:]) <= 110 - 50


def test_a_pass_ends_between_tasks_rather_than_within_one():
    samples = [
        Sample(tokens=(task,) * 50 + (member,) * 11, targets=(60,)) for task in (10, 11, 12) for member in range(4)
    ]
    assert split_samples(samples, 160, shared=True) == [[0, 1, 2, 3], [4, 5, 6, 7], [8, 9, 10, 11]]


def test_half_precision_stays_close_to_full(tiny):
    samples = random_tree(0)
    full, half = (load(tiny(), dtype=dtype) for dtype in ("float32", "bfloat16"))
    half.set_budget(replace(half.budget, checkpointing=True))
    assert half.backend.name != "plain"
    wanted, found = (loss_and_gradient(model, joined_logprobs, samples, 1.0) for model in (full, half))
    assert (wanted[0] - found[0]).abs().mean() < 0.05 and relative(found[2], wanted[2]) < 0.2
