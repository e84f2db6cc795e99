"""Where bfloat16 weights are multiplied in 16-bit integers, the rounding stays within what docs/cpu.md states."""

import pytest
import torch
from core_engine_builtin.cpu.isa import NAMES

from tests.cpu.backends import INTEGER_SETS, kernels, output, relative_error

pytestmark = [
    pytest.mark.parametrize("isa", [name for name in NAMES if name in INTEGER_SETS], indirect=True),
    pytest.mark.usefixtures("isa"),
]


def held(weight):
    backend, rows = kernels("bfloat16"), output(*weight.shape)
    backend.embed(token_ids=torch.arange(len(weight)).int(), table=backend.prepare_embedding(weight=weight), out=rows)
    return rows


def product(x, weight):
    backend, out = kernels("bfloat16"), output(len(x), len(weight))
    backend.linear(x=x, weight=backend.prepare_linear(weight=weight, bias=None), out=out)
    return out


def every_finite_value(order):
    values = order(2**16).to(torch.uint16).view(torch.bfloat16)
    return values[values.isfinite()].view(-1, 256)


WEIGHTS = {
    "every value, in order": lambda: every_finite_value(torch.arange),
    "every value, shuffled": lambda: every_finite_value(torch.randperm),
    "a wide range": lambda: (torch.randn(75, 96) * 2.0 ** torch.randint(-12, 1, (75, 96))).bfloat16(),
}


@pytest.mark.parametrize("make", WEIGHTS.values(), ids=WEIGHTS)
def test_only_weights_far_below_their_neighbours_move_and_by_little(make):
    weight = make()
    found, given = held(weight).double().view(-1, 32), weight.double().view(-1, 32)
    peaks = given.abs().amax(1, keepdim=True).clamp(min=2.0**-113)
    assert ((found - given).abs() <= peaks * 2**-14).all()
    assert (found == given)[given.abs() >= peaks / 64].all()


@pytest.mark.parametrize("rows", [*range(1, 18), 48, 49, 700])
def test_a_product_with_the_identity_gives_the_weights_as_they_are_held(rows):
    weight = (torch.randn(75, 700) * 2.0 ** torch.randint(-12, 1, (75, 700))).bfloat16()
    found = product(torch.eye(700)[-rows:], weight)
    torch.testing.assert_close(found, held(weight).T[-rows:], rtol=1e-6, atol=0)


@pytest.mark.parametrize("size", [1e-15, 1, 1e15])
@pytest.mark.parametrize(("outlier", "bound"), [(1, 0.1), (100, 0.6), (1 / 100, 0.6), (1000, 5), (1 / 1000, 5)])
def test_the_error_beside_that_of_rounding_the_inputs_to_bfloat16(size, outlier, bound):
    """A large input with small weights, or the reverse, coarsens its neighbours though they matter as much."""
    channels = torch.ones(2048).index_fill(0, torch.randperm(2048)[:4], outlier)
    x, weight = torch.randn(9, 2048) * channels * size, (torch.randn(64, 2048) / channels * size).bfloat16()
    exact = x.double() @ weight.double().T
    rounded = x.bfloat16().double() @ weight.double().T
    assert (product(x, weight) - exact).norm() < bound * (rounded - exact).norm()


def test_the_largest_weights_and_inputs_do_not_overflow():
    weight = torch.tensor([[255.0], [-255.0]]).repeat(1, 32).bfloat16()
    x = torch.cat([torch.ones(32, 32).tril(), -torch.ones(32, 32).tril(), 1 + torch.rand(200, 32)])
    assert relative_error(product(x, weight), x @ weight.float().T) < 1e-4


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
def test_a_weight_that_is_not_finite_spoils_its_own_output_only(value):
    weight = torch.randn(40, 64).bfloat16()
    weight[9, 33] = value
    finite = product(torch.randn(3, 64), weight).isfinite()
    assert finite.equal((torch.arange(40) != 9).expand(3, 40))


def test_any_weights_take_12_bits_and_a_quarter():
    weight = every_finite_value(torch.randperm)[:64]
    assert 8 * kernels("bfloat16").prepare_embedding(weight=weight).nbytes / weight.numel() == 12.25
