import pytest
import torch

from drillyard.engine.kernels.products import NF4_BLOCK, Nf4
from tests.tiny import relative, torch_threads

FORMS = [(32, False), (32, True), (16, False), (16, True), (4, False)]


def random_matrix(rows, columns, bits):
    if bits != 4 or columns % 2:  # A row of 4-bit numbers is whole bytes.
        return torch.randn(rows, columns + 3).to(torch.bfloat16 if bits == 16 else torch.float32)[:, :columns]
    codes, scales = torch.randint(256, (rows * columns // 2,)).byte(), torch.rand(rows * columns // NF4_BLOCK + 1)
    return Nf4(codes=codes, pairs=torch.randn(256, 2), scales=scales, shape=(rows, columns))


def maybe_packed(native, matrix, packed):
    return native.products.pack(matrix.clone(memory_format=torch.contiguous_format)) if packed else matrix


@pytest.mark.parametrize(("bits", "packed"), FORMS)
@pytest.mark.parametrize(("depth", "widths"), [(1, [1]), (37, [51, 50]), (398, [7, 32, 16]), (9000, [64])])
def test_weights_are_linear_layers_and_no_row_depends_on_the_others(native, depth, widths, bits, packed):
    torch.manual_seed(0)
    parts, outputs = [random_matrix(width, depth, bits) for width in widths], sum(widths)
    ups = [torch.randn(width, rank) for width, rank in zip(widths, (5, 0, 27), strict=False)]
    down = torch.randn(sum(up.shape[1] for up in ups), depth)
    weight = torch.cat([part.float() for part in parts]) + torch.block_diag(*ups) @ down
    inputs, low, base = (torch.randn(231, width + 3)[:, :width] for width in (depth, len(down), outputs))
    matrix = native.products.weights(*(maybe_packed(native, part, packed) for part in parts))
    matrix.adapt(down, ups)

    def first(rows):
        out = torch.full((rows, outputs + 40), 7.0)
        matrix.multiply(inputs[:rows], out[:, :outputs], base[:rows], low[:rows])
        assert (out[:, outputs:] == 7).all()
        return out[:, :outputs]

    with torch_threads(1):
        whole = first(231)
    assert relative(whole, inputs.double() @ weight.double().T + base) < 1e-5
    assert relative(low, inputs.double() @ down.double().T) < 1e-5
    with torch_threads(3):
        assert all(torch.equal(first(rows), whole[:rows]) for rows in (*range(18), 49, 231))


@pytest.mark.parametrize(("bits", "packed"), FORMS)
@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(
    ("rows", "depth", "columns"), [(0, 5, 32), (1, 1, 32), (13, 864, 96), (7, 224, 33), (7, 64, 34)]
)
def test_a_product_is_added_to_its_output(native, rows, depth, columns, transposed, threads, bits, packed):
    torch.manual_seed(0)
    a = torch.randn(depth, rows).T if transposed else torch.randn(rows, depth + 3)[:, :depth]
    b, out = random_matrix(depth, columns, bits), torch.randn(rows, columns + 5)
    wanted = out.double()
    wanted[:, :columns] += a.double() @ b.float().double()
    with torch_threads(threads):
        native.products.add_product(out[:, :columns], a, maybe_packed(native, b, packed))
    assert torch.allclose(out.double(), wanted, atol=1e-4)


@pytest.mark.parametrize("inputs", [torch.ones(2, 4), torch.ones(3, 3), torch.ones(3, 2).T, torch.ones(2, 3).double()])
def test_a_tensor_of_another_shape_or_type_never_reaches_the_kernel(native, inputs):
    with pytest.raises(ValueError, match=r"cannot take|fp32 matrices"):
        native.products.weights(torch.ones(5, 3)).multiply(inputs, torch.empty(2, 5))
