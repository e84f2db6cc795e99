"""bfloat16 weights that are multiplied as floats are held in about 12 bits, and must come back whole."""

import pytest
import torch
from core_engine_builtin.cpu.isa import NAMES

from tests.cpu.backends import INTEGER_SETS, kernels, output

pytestmark = pytest.mark.parametrize("isa", [name for name in NAMES if name not in INTEGER_SETS], indirect=True)


def from_bits(bits):
    return bits.to(torch.int32).to(torch.uint16).view(torch.bfloat16)


def with_high_bytes(count, shape):
    """Normal numbers with just so many different high bytes in every chunk."""
    highs = torch.cat([torch.arange(1, 127), torch.arange(129, 255)])[torch.randperm(252)[:count]]
    chunk = highs[torch.randperm(1024) % count].view(32, 32)
    return from_bits(chunk.repeat(shape[0] // 32, shape[1] // 32) << 8 | torch.randint(256, shape))


def some_chunks_spill():
    weight = torch.randn(75, 700).bfloat16()
    for output_, input_ in [(0, 0), (0, 320), (32, 352), (64, 672)]:
        part = weight[output_ : output_ + 32, input_ : input_ + 32]
        part[:] = with_high_bytes(100, (32, 32))[: part.shape[0], : part.shape[1]]
    return weight


WEIGHTS = {
    "zeros": lambda: torch.zeros(33, 40, dtype=torch.bfloat16),
    "full tables": lambda: with_high_bytes(16, (64, 96)),
    "one too many for a table": lambda: with_high_bytes(17, (64, 96)),
    "some chunks spill": some_chunks_spill,
}


@pytest.mark.parametrize("order", [torch.arange, torch.randperm])
def test_every_bit_pattern_is_embedded_as_it_was(isa, order):
    backend, bits, rows = kernels("bfloat16"), order(2**16).view(256, 256), output(256, 256)
    table = backend.prepare_embedding(weight=from_bits(bits))
    backend.embed(token_ids=torch.arange(256).int(), table=table, out=rows)
    assert rows.view(torch.uint32).long().equal(bits << 16)


@pytest.mark.parametrize("make", WEIGHTS.values(), ids=WEIGHTS)
@pytest.mark.parametrize("rows", [1, 2, 5, 12, 13, 100])
def test_a_product_with_the_identity_gives_every_weight_back(isa, make, rows):
    backend, weight = kernels("bfloat16"), make()
    prepared, found = backend.prepare_linear(weight=weight, bias=None), output(*weight.T.shape)
    for x, out in zip(torch.eye(weight.shape[1]).split(rows), found.split(rows), strict=True):
        backend.linear(x=x, weight=prepared, out=out)
    assert found.equal(weight.T.float())


def test_usual_weights_take_little_over_12_bits_and_none_take_much_over_16(isa):
    def bits(weight):
        return 8 * kernels("bfloat16").prepare_embedding(weight=weight).nbytes / weight.numel()

    assert bits(torch.randn(512, 512).bfloat16()) < (16.1 if isa == "portable" else 12.3)
    assert 16 <= bits(with_high_bytes(17, (64, 64))) < 16.2
