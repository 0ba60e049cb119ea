import pytest
import torch

from tests.tiny import relative, torch_threads


@pytest.mark.parametrize("bf16", [False, True])
@pytest.mark.parametrize(("depth", "outputs"), [(1, 1), (37, 101), (9000, 64)])
def test_a_packed_matrix_is_a_linear_layer_and_no_row_depends_on_the_others(native, depth, outputs, bf16):
    torch.manual_seed(0)
    weight, up = torch.randn(outputs, depth), torch.randn(outputs, 5)
    weight = weight.bfloat16().float() if bf16 else weight
    inputs, low, base = (torch.randn(131, width + 3)[:, :width] for width in (depth, 5, outputs))
    matrix, ups = native.products.weights(*weight.tensor_split(2), frozen=True), native.products.weights(up)
    assert matrix._packed.contents.bf16 == bf16

    def first(rows):
        out = torch.full((rows, outputs + 40), 7.0)
        matrix.multiply(inputs[:rows], out[:, :outputs], base[:rows], (low[:rows], ups))
        assert (out[:, outputs:] == 7).all()
        return out[:, :outputs]

    with torch_threads(1):
        whole = first(131)
    assert relative(whole, inputs.double() @ weight.double().T + low @ up.T + base) < 1e-5
    with torch_threads(3):
        assert all(torch.equal(first(rows), whole[:rows]) for rows in (*range(18), 49, 131))


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(("rows", "depth", "columns"), [(0, 5, 32), (1, 1, 32), (13, 500, 96), (7, 40, 33)])
def test_a_product_is_added_to_its_output(native, rows, depth, columns, transposed, threads):
    torch.manual_seed(0)
    a = torch.randn(depth, rows).T if transposed else torch.randn(rows, depth + 3)[:, :depth]
    b, out = torch.randn(depth, columns), torch.randn(rows, columns + 5)
    wanted = out.double()
    wanted[:, :columns] += a.double() @ b.double()
    with torch_threads(threads):
        native.products.add_product(out[:, :columns], a, b)
    assert torch.allclose(out.double(), wanted, atol=1e-4)


@pytest.mark.parametrize("inputs", [torch.ones(2, 4), torch.ones(3, 3), torch.ones(3, 2).T, torch.ones(2, 3).double()])
def test_a_tensor_of_another_shape_or_type_never_reaches_the_kernel(native, inputs):
    with pytest.raises(ValueError, match=r"cannot take|fp32 matrices"):
        native.products.weights(torch.ones(5, 3)).multiply(inputs, torch.empty(2, 5))
