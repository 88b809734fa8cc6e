"""The ops that treat each row alone: embed, take, linear, norm and gate."""

import pytest
import torch

from tests.kernels.inputs import activations, assert_close, ints, placed

SHAPES = [(1, 1, 0), (3, 37, 5), (5, 576, 0), (2, 4099, 13)]  # rows, width, gap between rows
shapes = pytest.mark.parametrize(("rows", "width", "gap"), SHAPES)


@pytest.mark.parametrize("width", [1, 37, 2100])
@pytest.mark.parametrize("first", [0, 40])
def test_embed_gives_zeros_for_tokens_outside_its_shard(ops, judge, width, first):
    table = torch.randn(21, width).bfloat16()
    tokens = ints([0, 20, 21, 39, 40, 60, 61, 17, 17, 57])
    actual = ops.embed(ops.matrix(table), tokens.to(ops.device), first)
    expected = judge.embed(judge.matrix(table), tokens, first).to(ops.activation_dtype)
    torch.testing.assert_close(actual.cpu(), expected, rtol=0, atol=0)


@shapes
def test_take_copies_the_named_rows(ops, judge, rows, width, gap):
    x, wanted = activations(ops, rows, width), ints([rows - 1, 0, rows // 2, 0])
    actual = ops.take(placed(ops, x, gap), wanted.to(ops.device))
    assert torch.equal(actual.cpu(), judge.take(x, wanted))


@pytest.mark.parametrize(
    ("rows", "inputs", "outputs", "gap"),
    [(1, 1, 1, 0), (1, 64, 48, 0), (3, 37, 53, 5), (7, 576, 200, 0), (70, 130, 17, 2)],
)
@pytest.mark.parametrize("stored", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("biased", [False, True])
def test_linear(ops, judge, rows, inputs, outputs, gap, stored, biased):
    x = activations(ops, rows, inputs)
    weight = (torch.randn(outputs, inputs) * inputs**-0.5).to(stored)
    bias = torch.randn(outputs).to(stored)
    actual = ops.linear(
        placed(ops, x, gap), ops.matrix(weight), ops.vector(bias) if biased else None
    )
    expected = x.double() @ judge.matrix(weight).data.double().T + judge.vector(bias) * biased
    assert_close(actual, expected.to(x.dtype))


@shapes
@pytest.mark.parametrize("added", [False, True])
def test_norm_returns_the_normed_sum_and_the_sum(ops, judge, rows, width, gap, added):
    x, weight = activations(ops, rows, width), torch.randn(width)
    residual = activations(ops, rows, width) if added else None
    own = placed(ops, residual, 2 * gap) if added else None
    normed, total = ops.norm(placed(ops, x, gap), own, ops.vector(weight), 1e-5)
    expected, expected_total = judge.norm(x, residual, judge.vector(weight), 1e-5)
    assert_close(normed, expected)
    assert torch.equal(total.cpu(), expected_total)


@pytest.mark.parametrize("magnitude", [0, 1e-3, 1e4])
def test_norm_of_tiny_and_huge_rows(ops, judge, magnitude):
    x, weight = activations(ops, 2, 96) * magnitude, torch.randn(96)
    normed, _ = ops.norm(placed(ops, x), None, ops.vector(weight), 1e-6)
    assert_close(normed, judge.norm(x, None, judge.vector(weight), 1e-6)[0])


@shapes
def test_gate(ops, judge, rows, width, gap):
    x = activations(ops, rows, 2 * width) * 3
    assert_close(ops.gate(placed(ops, x, gap)), judge.gate(x))


def test_gate_saturates_without_overflow(ops, judge):
    x = torch.tensor([[-6e4, -200, -88, 0, 88, 200, 6e4] + [1] * 7]).to(ops.activation_dtype)
    assert_close(ops.gate(placed(ops, x)), judge.gate(x))
