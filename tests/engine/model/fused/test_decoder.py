import pytest
import torch
from drillyard.engine.model.fused.packed import PackedLinears
from torch import nn

from drillyard.engine.kernels import native as kernels
from drillyard.engine.model.attention import Layer
from drillyard.engine.model.fused.decoder import NativePass
from drillyard.engine.samplers.base import Sampling
from drillyard.engine.samplers.local import LocalSampler
from tests.engine.model.fused.test_blocks import by_definition, library_for, random_paths, spoil_sources
from tests.engine.samplers.test_local import converse, gap, samples_of
from tests.tiny import load, relative, save_tiny, torch_threads


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize(("depth", "outputs", "bias"), [(1, 1, False), (37, 101, True), (3000, 64, False)])
@torch.no_grad()
def test_the_native_product_is_a_linear_layer_and_no_row_depends_on_the_others(depth, outputs, bias, threads):
    torch.manual_seed(0)
    layer, inputs = nn.Linear(depth, outputs, bias=bias), torch.randn(depth, 131).T
    packed = PackedLinears(layer, library=library_for(32))
    with torch_threads(1):
        whole = packed(inputs)
    assert relative(whole, layer.double()(inputs.double())) < 1e-5
    with torch_threads(threads):
        for rows in (*range(14), 49, 131):
            assert torch.equal(packed(inputs[:rows]), whole[:rows])


@pytest.mark.parametrize(("group", "window", "scale"), [(1, None, 0.2), (3, None, 4.0), (7, 5, 0.2)])
@pytest.mark.parametrize(("width", "threads"), [(64, 1), (64, 3), (128, 2)])
def test_the_native_pass_attends_as_the_definition_says(width, threads, group, window, scale):
    (spans, nodes), generator = random_paths(group), torch.Generator().manual_seed(group)
    query, pairs = (torch.randn(nodes, heads, width, generator=generator) for heads in (2 * group, 4))
    layer = Layer(index=0, scale=scale, softcap=None, window=window)
    with torch_threads(threads):
        found = NativePass(spans, 0, None, library_for(width)).attend(layer, query, pairs)
    assert relative(found, by_definition(spans, layer, query, pairs, query)[0]) < 2e-5


@pytest.mark.parametrize("decoding", ["single", "drafts"])
def test_the_native_kernels_sample_as_the_model_itself_does(wide_heads, decoding, monkeypatch):
    library_for(32)
    model, sampling, used = load(wide_heads), Sampling(top_k=3), set()
    for kind, name in ((kernels.NativeBlocks, "forward"), (kernels.NativeLinear, "__call__")):
        method = getattr(kind, name)
        monkeypatch.setattr(kind, name, lambda *given, method=method: used.add(method) or method(*given))
    with torch_threads(2):
        native = converse(LocalSampler(model, decoding), range(6), sampling)
    assert len(used) == 2
    model.fused = False
    assert samples_of(converse(LocalSampler(model, "single"), range(6), sampling)) == samples_of(native)
    assert gap(model, native) < 1e-4


@pytest.mark.parametrize(
    ("old", "new", "left"),
    [
        ("inputs + row * depth", "inputs + 0", "attention"),
        ("query, kv, out, 0)", "query, kv, out, 0), *out = 9", "linear"),
    ],
)
def test_a_sampling_kernel_that_disagrees_turns_off_only_itself(tmp_path, monkeypatch, old, new, left):
    library_for(32)
    spoil_sources(tmp_path, monkeypatch, old, new)
    spoilt = kernels.build(32)
    monkeypatch.setattr("drillyard.engine.model.language_model.checked_kernels", lambda width: spoilt)
    with pytest.warns(UserWarning, match="slower without its"):
        model = load(save_tiny(tmp_path / "model", head_dim=32))
    assert model.trains_fused() and model.sampling_kernels == {left}


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(("rows", "depth", "columns"), [(0, 5, 32), (1, 1, 32), (13, 500, 96), (7, 40, 33)])
def test_the_updates_native_product_adds_to_its_output(rows, depth, columns, transposed, threads):
    torch.manual_seed(0)
    a, out = torch.randn(rows, depth + 3)[:, :depth], torch.randn(rows, columns + 5)
    b = torch.randn(columns, depth).T if transposed else torch.randn(depth, columns)
    wanted = out.double()
    wanted[:, :columns] += a.double() @ b.double()
    with torch_threads(threads):
        kernels.native_product(library_for(32), out[:, :columns], a, b)
    assert torch.allclose(out.double(), wanted, atol=1e-4)
