import pytest
import torch
from core_engine.plugin import LowRankUpdates
from core_engine_builtin.reference.kernels import ReferenceKernels
from torch.testing import assert_close

from tests.cpu.backends import kernels, output

each_width = pytest.mark.parametrize("width", [2, 38, 576])


@each_width
def test_norms_match_the_reference_in_place_and_on_strided_heads(isa, width):
    x, residual, weight, results = torch.randn(30, 5, width), torch.randn(30, width), torch.randn(width), []
    for backend in (kernels(), kernels(kind=ReferenceKernels)):
        own, total = x.clone(), residual.clone()
        backend.rms_norm(x=own[:, 1:4], weight=weight, eps=1e-5, out=own[:, 1:4])
        backend.add_rms_norm(x=own[:, 0], residual=total, weight=weight, eps=1e-5, out=own[:, 0])
        results.append((own, total))
    assert_close(*results)


@each_width
def test_layer_norm_matches_the_pytorch_body(isa, width):
    (x, addend), (weight, bias) = torch.randn(2, 30, width), torch.randn(2, width)
    found, expected = output(30, width), output(30, width)
    for backend, out in ((kernels(), found), (kernels(kind=ReferenceKernels), expected)):
        backend.layer_norm(x=x, addend=addend, weight=weight, bias=bias, eps=1e-2, out=out)
    assert_close(found, expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("embeds", [False, True])
def test_low_rank_updates_match_the_pytorch_body(isa, dtype, embeds):
    down, up, ranks = (
        torch.randn(2, 2, 9, 75).to(dtype),
        torch.randn(2, 9, 88).to(dtype),
        torch.tensor([[9, 0], [3, 8]]),
    )
    updates = LowRankUpdates(down=down, up=up, ranks=ranks.int(), widths=(69, 19))
    x, slots = torch.randint(75, (17,)).int() if embeds else torch.randn(17, 75), torch.randint(3, (17,)).int()
    found, expected = torch.randn(17, 88).repeat(2, 1, 1)
    for backend, out in ((kernels(), found), (kernels(kind=ReferenceKernels), expected)):
        backend.add_low_rank(x=x, slots=slots, updates=updates, out=out)
    assert_close(found, expected, atol=1e-4, rtol=1e-5)


@each_width
def test_rotary_matches_the_reference(isa, width):
    heads, cos_sin, positions = torch.randn(30, 6, width), torch.randn(50, width), torch.randint(50, (30,)).int()
    found, expected = heads.clone(), heads.clone()
    for backend, x in ((kernels(), found), (kernels(kind=ReferenceKernels), expected)):
        backend.rotary(query=x[:, :3], key=x[:, 3:5], positions=positions, cos_sin=cos_sin)
    assert_close(found, expected)


@pytest.mark.parametrize("activation", ["silu", "gelu", "gelu_tanh"])
def test_activations_match_the_reference_from_tiny_to_huge_inputs(isa, activation):
    sizes = torch.cat([torch.linspace(0, 12, 500), torch.logspace(-20, 10, 101)])
    gate, up = torch.stack([sizes, -sizes]), torch.randn(2, 601)
    found, expected = output(2, 601), output(2, 601)
    kernels().gated_activation(gate=gate, up=up, activation=activation, out=found)
    kernels(kind=ReferenceKernels).gated_activation(gate=gate, up=up, activation=activation, out=expected)
    assert_close(found, expected, atol=5e-6, rtol=2e-6)


@each_width
@pytest.mark.parametrize("target", ["x", "addend", "out"])
@pytest.mark.parametrize("adds", [True, False])
def test_scale_add_has_the_bits_of_the_pytorch_body_into_any_operand(isa, width, target, adds):
    found = torch.randn(30, 3, width)
    expected = found.clone()
    for backend, memory in ((kernels(), found), (kernels(kind=ReferenceKernels), expected)):
        arrays = dict(zip(("x", "addend", "out"), memory.unbind(1), strict=True))
        backend.scale_add(x=arrays["x"], factor=-1.7, addend=arrays["addend"] if adds else None, out=arrays[target])
    assert found.equal(expected)


def tiny_to_huge():
    sizes = torch.cat([torch.linspace(0, 12, 500), torch.logspace(-20, 10, 100), torch.tensor([torch.nan])])
    return torch.stack([sizes, -sizes])


@pytest.mark.parametrize("function", ["identity", "sigmoid", "relu"])
@pytest.mark.parametrize("one_column", [False, True])
def test_gates_match_the_pytorch_body_from_tiny_to_huge_inputs_and_pass_on_nan(isa, function, one_column):
    gate = tiny_to_huge().view(-1, 1) if one_column else tiny_to_huge()
    found = torch.randn(len(gate), 11 if one_column else gate.shape[1])
    expected = found.clone()
    kernels().gate(gate=gate, up=found, function=function, out=found)
    kernels(kind=ReferenceKernels).gate(gate=gate, up=expected, function=function, out=expected)
    assert_close(found, expected, atol=1e-6, rtol=2e-6, equal_nan=True)


def test_a_soft_cap_matches_the_pytorch_body_on_rows_that_threads_share(isa):
    found = 10 * tiny_to_huge().repeat(1, 30)
    expected = found.clone()
    kernels().soft_cap(x=found[:, 3:-3], cap=30.0)
    kernels(kind=ReferenceKernels).soft_cap(x=expected[:, 3:-3], cap=30.0)
    assert_close(found, expected, atol=1e-5, rtol=1e-6, equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_a_tied_matrix_embeds_exactly_and_serves_as_the_head(dtype):
    backend, weight = kernels(), (torch.randn(77, 45) * torch.logspace(-8, 2, 45)).to(dtype)
    table, head = backend.prepare_tied(weight=weight)
    token_ids, rows, logits = torch.randperm(77).int(), output(77, 45), output(45, 77)
    backend.embed(token_ids=token_ids, table=table, out=rows)
    backend.linear(x=torch.eye(45), weight=head, out=logits)
    assert rows.equal(weight[token_ids].float())
    assert logits.equal(weight.T.float())
