"""Checks each C++ build's routing and experts against the reference, and for batch invariance."""

import math
import re
from dataclasses import replace

import pytest
import torch
from torch.testing import assert_close

from nanoserve.kernels.layer_types import ClampedSwiGLU, Routing, RoutingParams, SharedExpertOutput
from nanoserve.kernels.matrices import FusedMatrix
from nanoserve.kernels.quantized import Factor, QuantizedWeight, dequantize
from nanoserve.kernels.reference.experts import mix_experts
from tests.kernels.test_cpu_kernels import REFERENCE, random_weight
from tests.kernels.test_quantized import shuffled
from tests.support.batches import lossless_activations
from tests.support.forms import DOUBLED_FP4, FORMS, random_form

HIDDEN = 70
INNER = 37
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16, "int8": torch.int8}
# Each expert has the formats of its gate and up projections, if they differ, and of its down.
MIXED = [
    ("int8", "bf16"),
    ("Q4_K", "Q6_K", "Q4_K"),
    ("shuffled AWQ", "shuffled AWQ"),
    ("fp32", "shuffled FP8", "int8"),
    ("Q5_1", "fp16"),
]
LAYERS = {name: [(name, name)] * 5 for name in [*DTYPES, *FORMS, "shuffled AWQ"]}
LAYERS["mixed"] = MIXED
LAYERS["mixed, unfused"] = [formats[-2:] for formats in MIXED]
BIAS = torch.linspace(-0.2, 0.2, 40).flip(0).roll(7)
ROUTERS = {
    "one expert": (1, RoutingParams(1)),
    "softmax": (32, RoutingParams(8)),
    "all experts": (5, RoutingParams(5, normalizes_weights=False)),
    "many experts": (130, RoutingParams(3, normalizes_weights=False, scale=2.5)),
    "sigmoid": (21, RoutingParams(4, "sigmoid", normalizes_weights=False)),
    "bias": (40, RoutingParams(6, "sigmoid", scale=2.5, selection_bias=BIAS)),
    "groups": (40, RoutingParams(6, "sigmoid", True, 1, BIAS, num_groups=8, groups_per_token=3)),
    "expert scales": (40, RoutingParams(4, scale=2.5, expert_scales=1 + BIAS)),
    "groups of one": (6, RoutingParams(2, num_groups=6, groups_per_token=3)),
}


def weight_in(name, outputs, inputs):
    if name in DTYPES:
        return random_weight(outputs, inputs, DTYPES[name])
    weight = random_form(name.removeprefix("shuffled "), outputs, inputs)
    return shuffled(weight) if name.startswith("shuffled") else weight


def random_layer(name):
    """For each expert, the segments of its gate and up projections, and its down projection."""
    return [
        (
            [weight_in(each, 2 * INNER // len(gate_up), HIDDEN) for each in gate_up],
            weight_in(down, HIDDEN, INNER),
        )
        for *gate_up, down in LAYERS[name]
    ]


def stack(kernels, layer):
    def pack(weight):
        return kernels.pack(weight, torch.linspace(-1, 1, len(dequantize(weight))))

    def fuse(segments):
        return FusedMatrix(tuple(map(pack, segments))) if segments[1:] else pack(segments[0])

    gate_ups, downs = zip(*layer, strict=True)
    return kernels.stack_experts(list(map(fuse, gate_ups)), list(map(pack, downs)))


def random_routing(num_tokens):
    """The experts get very different numbers of rows."""
    return REFERENCE.route(torch.randn(num_tokens, 5) + torch.arange(5), RoutingParams(3))


def select(tensors, rows):
    return type(tensors)(*(tensor[rows] for tensor in tensors))


@pytest.mark.parametrize("router", ROUTERS)
def test_route(kernels, with_threads, router):
    num_experts, params = ROUTERS[router]
    logits = 2 * torch.randn(70, num_experts)
    logits[0] = 0  # The lowest ids win the ties.
    logits[1] = -200  # Every sigmoid underflows.
    logits[2, 1:] = -math.inf
    actual = kernels.route(logits, params)
    assert_close(actual, REFERENCE.route(logits, params))
    alone = with_threads(1).route(logits[41:42], params)
    assert_close(alone, select(actual, slice(41, 42)), rtol=0, atol=0)


@pytest.mark.parametrize("router", ROUTERS)
def test_logits_that_are_not_finite_give_distinct_ids_in_range(kernels, router):
    num_experts, params = ROUTERS[router]
    values = torch.tensor([math.nan, -math.nan, math.inf, -math.inf, 0])
    logits = values[torch.randint(5, (30, num_experts))]
    logits[:5] = values[:, None]
    for ids in kernels.route(logits, params).expert_ids.tolist():
        assert len(set(ids) & set(range(num_experts))) == params.per_token


@pytest.mark.parametrize("layer", LAYERS)
def test_experts_have_the_bits_of_linear_on_each_expert(kernels, layer):
    """Other tests compare `linear` with exact products, for every format."""
    x = torch.randn(30, HIDDEN)
    routing = random_routing(30)
    arguments = x, stack(kernels, random_layer(layer)), routing, "silu"
    actual = kernels.experts(*arguments)
    assert torch.equal(actual, mix_experts(kernels, *arguments))


@pytest.mark.parametrize("activation", ["silu", "gelu_tanh", ClampedSwiGLU(1.702, 1.5)], ids=str)
@pytest.mark.parametrize("shared_expert", ["none", "plain", "gated"])
def test_experts_equal_the_reference(kernels, activation, shared_expert):
    layer = random_layer("fp32")
    x = torch.randn(9, HIDDEN)
    gate_logits = 3 * torch.randn(9, 1) if shared_expert == "gated" else None
    shared = SharedExpertOutput(torch.randn(9, HIDDEN), gate_logits)
    arguments = random_routing(9), activation, None if shared_expert == "none" else shared
    expected = REFERENCE.experts(x, stack(REFERENCE, layer), *arguments)
    assert_close(kernels.experts(x, stack(kernels, layer), *arguments), expected)


@pytest.mark.parametrize("is_fused", [False, True])
def test_clamped_swiglu_on_mxfp4_experts_with_biases(kernels, is_fused):
    """The down projection is the identity, so that no activation is quantized after the gate."""

    def mxfp4(outputs):
        codes = torch.randint(16, (outputs, HIDDEN), dtype=torch.uint8)
        scales = 2.0 ** torch.randint(-6, -3, (outputs, 3))
        return QuantizedWeight(codes, 4, (Factor(scales.bfloat16(), 32),), (), DOUBLED_FP4)

    sizes = [INNER, INNER] if is_fused else [2 * INNER]
    layer = [(list(map(mxfp4, sizes)), torch.eye(HIDDEN, INNER)) for _ in range(5)]
    x = lossless_activations(9, HIDDEN)
    x[4, 0] = math.nan
    arguments = random_routing(9), ClampedSwiGLU(1.702, 1.5)
    expected = REFERENCE.experts(x, stack(REFERENCE, layer), *arguments)
    actual = kernels.experts(x, stack(kernels, layer), *arguments)
    assert_close(actual, expected, equal_nan=True)
    assert actual.isnan().any(dim=1).tolist() == [row == 4 for row in range(9)]


@pytest.mark.parametrize("layer", ["bf16", "int8", "Q4_K", "mixed"])
def test_a_token_has_the_same_bits_in_any_batch_on_any_threads(with_threads, layer):
    num_tokens = 1400  # The kernel takes these in several passes.
    one_thread = with_threads(1)
    weights = stack(one_thread, random_layer(layer))
    x = torch.randn(num_tokens, HIDDEN)
    routing = random_routing(num_tokens)
    shared = SharedExpertOutput(torch.randn_like(x), torch.randn(num_tokens, 1))
    whole = one_thread.experts(x, weights, routing, "silu", shared)
    for threaded in with_threads(2), with_threads(9):
        for count in 0, 1, 2, 5, 13, 50, 600:
            rows = slice(num_tokens - 2 * count, num_tokens - count)
            arguments = x[rows], weights, select(routing, rows), "silu", select(shared, rows)
            assert torch.equal(threaded.experts(*arguments), whole[rows])


def test_a_replay_follows_the_current_routing(kernels):
    weights = stack(kernels, random_layer("mixed"))
    router = kernels.pack(torch.randn(5, HIDDEN))
    x = torch.zeros(3, HIDDEN)

    def route():
        return kernels.route(kernels.linear(x, router), RoutingParams(2))

    def step():
        return kernels.experts(x, weights, route(), "silu")

    replay = kernels.capture(step)
    seen_ids = set()
    for _ in range(4):
        x.normal_()
        assert torch.equal(replay(), step())
        seen_ids.add(str(route().expert_ids))
    assert len(seen_ids) == 4


@pytest.mark.parametrize("layer", ["bf16", "int8", "mixed"])
def test_a_value_that_is_not_finite_spoils_only_its_own_token(kernels, layer):
    weights = stack(kernels, random_layer(layer))
    router = kernels.pack(torch.randn(5, HIDDEN))

    def run(x):
        routing = kernels.route(kernels.linear(x, router), RoutingParams(3))
        return kernels.experts(x, weights, routing, "silu")

    x = torch.randn(5, HIDDEN)
    clean = run(x)
    x[1, 3] = math.nan
    x[3, 69] = math.inf
    spoiled = run(x)
    assert torch.equal(spoiled[0::2], clean[0::2])
    assert not spoiled[1::2].isfinite().any()


def test_an_id_out_of_range_adds_nothing_and_an_id_may_repeat(kernels):
    layer = random_layer("fp32")
    x = torch.randn(1, HIDDEN).repeat(4, 1)
    ids = torch.tensor([[5, 2, -1], [2, 2**31 - 1, 2], [2, -(2**31), 6], [5, 5, 5]]).int()
    factors = torch.tensor([[math.nan, 1, math.inf], [0.5, 7, 0.5], [1, 1, 1], [1, 1, 1]])
    routing = Routing(factors, ids)
    for backend in kernels, REFERENCE:
        weights = stack(backend, layer)
        term = backend.linear(backend.linear(x, weights.gate_ups[2], "silu"), weights.downs[2])
        out = backend.experts(x, weights, routing, "silu")
        assert_close(out[:3], term[:3])
        assert not out[3].any()
        assert not backend.experts(x[3:], weights, select(routing, slice(3, 4)), "silu").any()


def test_experts_refuse_tensors_that_they_would_misread(kernels):
    weights = stack(kernels, random_layer("fp32"))
    x = torch.randn(4, HIDDEN)
    factors, ids = routing = random_routing(4)
    for wrong, error, message in [
        ({"x": x[:, 1:]}, ValueError, "the experts' input must be [4, 70], not [4, 69]"),
        ({"routing": Routing(factors, ids[1:])}, ValueError, "expert ids must be [4, 3]"),
        ({"routing": Routing(factors[:, 1:], ids)}, ValueError, "routing weights must be [4, 3]"),
        ({"shared": SharedExpertOutput(x[1:])}, ValueError, "values must be [4, 70]"),
        ({"shared": SharedExpertOutput(x, x)}, ValueError, "gate logits must be [4, 1]"),
        ({"routing": Routing(factors, ids.long())}, TypeError, "expert_ids is int32"),
        ({"routing": Routing(factors.bfloat16(), ids)}, TypeError, "weights is float32"),
        ({"routing": Routing(factors, ids.T.contiguous().T)}, TypeError, "a strided tensor"),
    ]:
        arguments = {"x": x, "weights": weights, "routing": routing, "activation": "silu"}
        with pytest.raises(error, match=re.escape(message)):
            kernels.experts(**arguments | wrong)
    with pytest.raises(ValueError, match="5 gate and up projections and 4 down"):
        kernels.stack_experts(weights.gate_ups, weights.downs[1:])
    with pytest.raises(ValueError, match=re.escape("expert 4's down must be [70, 37]")):
        kernels.stack_experts(weights.gate_ups, [*weights.downs[1:], weights.gate_ups[0]])


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        ({"per_token": 7}, "cannot go to 7 of 6 experts"),
        ({"num_groups": 2, "groups_per_token": 3}, "cannot go to 3 of 2 groups"),
        ({"num_groups": 4}, "6 experts cannot form 4 equal groups"),
        ({"selection_bias": torch.zeros(5)}, "the selection bias must be [6], not [5]"),
        ({"expert_scales": torch.zeros(5)}, "the expert scales must be [6], not [5]"),
    ],
)
def test_route_refuses_parameters_that_do_not_fit_the_logits(kernels, wrong, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        kernels.route(torch.zeros(2, 6), replace(RoutingParams(2), **wrong))
