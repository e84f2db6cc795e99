import pytest
import torch
from core_engine.plugin import ClampedSwiGLU, Routing
from core_engine_builtin.reference.kernels import ReferenceKernels
from torch.testing import assert_close

from tests.cpu.backends import expert, kernels, output, packed, recorded, relative_error, threads

EXPERTS, WIDTH, INNER = 24, 70, 45
ROUTINGS = {
    "top 1": Routing(top_k=1, renormalize=False),
    "renormalized": Routing(top_k=5, renormalize=True),
    "all": Routing(top_k=EXPERTS, renormalize=False),
    "sigmoid": Routing(top_k=3, renormalize=False, score="sigmoid"),
    "sigmoid in groups": Routing(top_k=4, renormalize=True, score="sigmoid", groups=4, top_groups=2),
    "softmax in groups": Routing(top_k=3, renormalize=True, groups=8, top_groups=1),
    "groups of one": Routing(top_k=2, renormalize=False, groups=EXPERTS, top_groups=EXPERTS - 1),
}
each_routing = pytest.mark.parametrize("routing", ROUTINGS.values(), ids=ROUTINGS)
each_kind = pytest.mark.parametrize(
    ("activation", "biased"),
    [("silu", False), ("gelu_tanh", True), ("relu2", True), (ClampedSwiGLU(limit=0.3, alpha=1.702), True)],
    ids=["fused gates", "biases", "relu2", "clamped"],
)


def route(backend, logits, routing, bias=None, scales=None):
    choices = {
        "chosen": torch.full((len(logits), routing.top_k), -1).int(),
        "shares": output(len(logits), routing.top_k),
    }
    backend.route(router_logits=logits, routing=routing, bias=bias, scales=scales, **choices)
    return choices


@each_routing
@pytest.mark.parametrize("extras", [(), ("bias",), ("scales",), ("bias", "scales")], ids=str)
def test_routing_matches_the_pytorch_body(isa, routing, extras):
    logits, vectors = torch.randn(50, EXPERTS + 3)[:, 3:], {name: torch.rand(EXPERTS) / 4 for name in extras}
    found, expected = (route(one, logits, routing, **vectors) for one in (kernels(), kernels(kind=ReferenceKernels)))
    assert_close(found, expected, atol=0, rtol=1e-5)


@each_routing
def test_of_equal_experts_and_groups_the_first_are_chosen(isa, routing):
    chosen = route(kernels(), torch.ones(1, EXPERTS), routing)["chosen"]
    assert chosen.tolist() == [list(range(routing.top_k))]


@each_routing
@pytest.mark.parametrize("offset", [-1000.0, 1000.0])
def test_shares_stay_finite_where_exp_overflows(isa, routing, offset):
    logits = torch.randn(20, EXPERTS) + offset
    found, expected = (route(one, logits, routing)["shares"] for one in (kernels(), kernels(kind=ReferenceKernels)))
    assert_close(found, expected)


@each_routing
@pytest.mark.parametrize("bias", [None, torch.zeros(EXPERTS)], ids=["plain", "bias"])
def test_nan_at_any_expert_shows_in_the_shares_and_distinct_experts_are_still_chosen(isa, routing, bias):
    logits = torch.randn(EXPERTS + 2, EXPERTS)
    logits.diagonal().fill_(torch.nan)
    logits[-2] = torch.nan
    choices = route(kernels(), logits, routing, bias)
    assert choices["shares"][:-1].isnan().all() and choices["shares"][-1].isfinite().all()
    assert all(len(set(row) & set(range(EXPERTS))) == routing.top_k for row in choices["chosen"].tolist())


def some_experts(activation, biased):
    def dense(outputs, inputs):
        return (torch.randn(outputs, inputs) / inputs**0.5).bfloat16()

    forms = [
        dense,
        packed,
        lambda *shape: packed(*shape, bits=3, scattered=True),
        dense,
        lambda *shape: packed(*shape, bits=8),
    ]
    return [
        expert(
            None if activation == "relu2" else form(INNER, WIDTH),
            dense(INNER, WIDTH),
            form(WIDTH, INNER),
            biased=biased,
        )
        for form in forms
    ]


def mix(backend, weights, x, chosen, shares):
    out = output(*x.shape)
    backend.mixture(x=x, chosen=chosen, shares=shares, weights=weights, out=out)
    return out


def some_tokens(count, top_k=3):
    return torch.randn(count, WIDTH) / 4, torch.rand(count, 5).argsort()[:, :top_k].int(), torch.rand(count, top_k)


@each_kind
@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-5), ("bfloat16", 4e-2)])
@pytest.mark.parametrize("top_k", [1, 5])
def test_a_mixture_matches_the_pytorch_body(isa, activation, biased, dtype, tolerance, top_k):
    experts, tokens = some_experts(activation, biased), some_tokens(60, top_k)
    found, expected = (
        mix(backend, backend.prepare_mixture(experts=experts, activation=activation), *tokens)
        for backend in (kernels(dtype), kernels(dtype, ReferenceKernels))
    )
    assert relative_error(found, expected) < tolerance


@each_kind
def test_a_token_gets_the_same_bits_alone_and_in_a_batch_and_keeps_its_nan_to_itself(isa, activation, biased):
    backend, (x, chosen, shares) = kernels("bfloat16"), some_tokens(40)
    weights = backend.prepare_mixture(experts=some_experts(activation, biased), activation=activation)
    x[0, 5] = shares[1, 2] = torch.nan
    with threads(1):
        alone = torch.cat([mix(backend, weights, x[[row]], chosen[[row]], shares[[row]]) for row in range(40)])
    with threads(3):
        together = mix(backend, weights, x, chosen, shares)
    assert together[:2].isnan().all()
    assert together[2:].equal(alone[2:])


def test_a_replay_follows_new_choices_and_checks_them_again():
    backend, (x, chosen, shares), out = kernels(), some_tokens(9), output(9, WIDTH)
    weights = backend.prepare_mixture(experts=some_experts("silu", False), activation="silu")
    replay = recorded(lambda: backend.mixture(x=x, chosen=chosen, shares=shares, weights=weights, out=out))
    chosen += 1
    with pytest.raises(ValueError, match="does not exist"):
        replay()
    chosen %= 5
    replay()
    assert out.equal(mix(backend, weights, x, chosen, shares))
