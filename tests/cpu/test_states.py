"""Convolution and the two scans. A state's layout is the kernels' own, so they are compared by their outputs."""

from dataclasses import dataclass
from itertools import pairwise

import pytest
import torch
from core_engine_builtin.reference.kernels import ReferenceKernels

from tests.cpu.backends import kernels, output, recorded, relative_error, state_rows, threads

LENGTH, SLOTS = 40, 6


@dataclass
class Layer:
    operation: str
    by_token: dict
    """The shape of each input's row."""
    out: tuple
    state: tuple
    constants: dict

    def tokens(self, count=LENGTH):
        return {name: torch.randn(count, *shape) for name, shape in self.by_token.items()}

    def stale_state(self):
        return output(SLOTS, *self.state)

    def call(self, backend, state, rows, tokens, out):
        getattr(backend, self.operation)(**tokens, **self.constants, state=state, rows=rows, out=out)

    def step(self, backend, state, *sequences):
        """Each sequence is its tokens and then a run of `state_rows`. Returns each one's outputs."""
        rows = state_rows(*(run for _, *run in sequences))
        tokens = {name: torch.cat([own[name][at] for own, _, at, *_ in sequences]) for name in self.by_token}
        self.call(backend, state, rows, tokens, out := output(len(rows), *self.out))
        return out.split([len(at) for _, _, at, *_ in sequences])

    def whole(self, backend, tokens):
        return self.step(backend, self.stale_state(), (tokens, 1, range(LENGTH)))[0]


def convolution(channels, size, *, plain=False):
    constants = {"weight": torch.randn(size, channels), "bias": None if plain else torch.randn(channels)}
    return Layer("convolve", {"x": (channels,)}, (channels,), (size - 1, channels), constants | {"silu": not plain})


def scan(operation, heads, groups, key_dim, value_dim):
    by_token = {"query": (groups, key_dim), "key": (groups, key_dim), "value": (heads, value_dim), "dt": (heads,)}
    constants = {"dt_bias": torch.randn(heads), "rates": torch.logspace(-2, 0, heads)}
    if operation == "gated_delta_rule":
        by_token["beta"] = (heads,)
    else:
        constants |= {"skip": torch.randn(heads), "dt_limits": (0.1, 1.5)}
    return Layer(operation, by_token, (heads, value_dim), (heads, key_dim, value_dim), constants)


LAYERS = {
    "convolution of 4, in three tasks": lambda: convolution(1031, 4),
    "convolution of 1": lambda: convolution(5, 1, plain=True),
    "the longest convolution": lambda: convolution(19, 64, plain=True),
    "delta rule": lambda: scan("gated_delta_rule", 4, 2, 128, 128),
    "delta rule of odd sizes": lambda: scan("gated_delta_rule", 3, 3, 13, 75),
    "mamba": lambda: scan("selective_scan", 6, 2, 128, 64),
    "mamba of odd sizes": lambda: scan("selective_scan", 3, 1, 7, 35),
}


@pytest.fixture(params=LAYERS)
def layer(request, seeded_on_two_threads):
    return LAYERS[request.param]()


def test_a_state_layer_matches_the_pytorch_body(isa, layer):
    tokens = layer.tokens()
    with threads(1):
        expected = layer.whole(kernels(kind=ReferenceKernels), tokens)
    assert relative_error(layer.whole(kernels(), tokens), expected) < 1e-5


@pytest.mark.parametrize(("count", "cuts"), [(1, [17]), (2, range(1, LENGTH)), (5, [1, 3, 4, 20, 39])])
def test_a_token_has_the_same_bits_in_any_chunk_beside_any_sequence_on_any_threads(isa, layer, count, cuts):
    backend, tokens, state, found = kernels(), layer.tokens(), layer.stale_state(), []
    stranger = {name: values * torch.nan for name, values in tokens.items()}
    with threads(count):
        for number, ends in enumerate(pairwise([0, *cuts, LENGTH])):
            before, padding = (stranger, 3, range(number, number + 1)), (stranger, 0, range(1))
            found.append(layer.step(backend, state, before, (tokens, 4, range(*ends)), padding, padding)[1])
    assert torch.cat(found).equal(layer.whole(backend, tokens))


def test_a_sequence_goes_on_from_a_snapshot_or_a_copied_slot_with_the_same_bits(isa, layer):
    backend, tokens, state = kernels(), layer.tokens(), layer.stale_state()
    expected = layer.whole(backend, tokens)
    layer.step(backend, state, (tokens, 1, range(20), {0: 2, 9: 3, 19: 4}))
    state[5] = state[1]
    starts = {1: 20, 2: 1, 3: 10, 4: 20, 5: 20}
    found = layer.step(backend, state, *((tokens, slot, range(start, LENGTH)) for slot, start in starts.items()))
    assert [rest.equal(expected[start:]) for rest, start in zip(found, starts.values(), strict=True)] == [True] * 5
    assert state[0].isnan().all()


def test_nan_in_any_input_shows_in_that_tokens_output_and_no_earlier_one(isa, layer):
    for name in layer.by_token:
        tokens = layer.tokens()
        tokens[name][7].view(-1)[0] = torch.nan
        out = layer.whole(kernels(), tokens)
        assert out[:7].isfinite().all() and out[7].isnan().any(), name


def test_a_replay_follows_new_rows_and_checks_them_again(layer):
    backend, tokens, state, out = kernels(), layer.tokens(), layer.stale_state(), output(LENGTH, *layer.out)
    rows = state_rows(*[(0, range(1))] * LENGTH)
    replay = recorded(lambda: layer.call(backend, state, rows, tokens, out))
    rows.copy_(state_rows((SLOTS, range(LENGTH))))
    with pytest.raises(ValueError, match="outside the state"):
        replay()
    rows[:, 0] = 2
    replay()
    assert out.equal(layer.whole(backend, tokens))
