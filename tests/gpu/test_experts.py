"""Checks the Triton kernels for routing and mixtures of experts against the reference."""

import math
import weakref
from dataclasses import replace

import pytest
import torch
from torch.testing import assert_close

from nanoserve.kernels.gpu.chip import Chip
from nanoserve.kernels.gpu.experts.routing import sort_pairs
from nanoserve.kernels.layer_types import ClampedSwiGLU, Routing, RoutingParams, SharedExpertOutput
from nanoserve.kernels.matrices import FusedMatrix
from nanoserve.kernels.quantized import dequantize, round_to_int8
from nanoserve.kernels.reference.backend import ReferenceKernels
from nanoserve.kernels.reference.experts import mix_experts, route
from tests.gpu import production
from tests.gpu.target import DEVICE, HALF, needs_full_size, needs_gpu, needs_real_kernels
from tests.support.batches import ints, to_device
from tests.support.forms import FORMS, random_form

REFERENCE = ReferenceKernels()
# Triton's interpreter computes with numpy, which warns about NaN.
pytestmark = [
    pytest.mark.filterwarnings("ignore::RuntimeWarning"),
    pytest.mark.usefixtures("poisoned_outputs"),
]

# Each has the number of experts, and the router. Sizes that are no power of two leave padding.
ROUTERS = {
    "softmax": (5, RoutingParams(2)),
    "not normalized": (60, RoutingParams(3, normalizes_weights=False, scale=1.5)),
    "a scale for each expert": (6, RoutingParams(3, expert_scales=torch.linspace(0.5, 2, 6))),
    "every expert": (3, RoutingParams(3)),
    "sigmoid with a bias": (7, RoutingParams(1, "sigmoid", selection_bias=torch.arange(7) % 3 / 8)),
    # Negative merits must still beat those of the groups that are left out.
    "groups": (15, RoutingParams(4, "sigmoid", True, 2.5, torch.arange(15) % 4 / 8 - 2, 5, 2)),
    "groups of one": (6, RoutingParams(2, num_groups=6, groups_per_token=3)),
    "all the groups": (6, RoutingParams(2, num_groups=3, groups_per_token=3)),
}


def check_route(kernels, logits, params):
    expected = route(logits, params)
    actual = kernels.route(logits.to(DEVICE), to_device(params, DEVICE))
    assert torch.equal(actual.expert_ids.cpu(), expected.expert_ids)
    assert_close(actual.weights.cpu(), expected.weights)


@pytest.mark.parametrize("router", ROUTERS)
def test_routing(kernels, dtype, router):
    num_experts, params = ROUTERS[router]
    logits = torch.randn(6, num_experts) * 2
    logits[0] = 1  # Among equal scores the lowest id wins.
    logits[1] = logits[1].round()
    logits[2] = -200  # Every sigmoid underflows.
    check_route(kernels, logits.to(dtype), params)


@pytest.mark.parametrize("router", ROUTERS)
def test_a_token_that_is_not_finite_gets_distinct_experts(half, router):
    num_experts, params = ROUTERS[router]
    logits = torch.tensor([math.nan, math.inf, -math.inf, 0])[:, None].repeat(1, num_experts)
    logits[3, 1] = math.nan
    routing = half.route(logits.to(DEVICE, HALF), to_device(params, DEVICE))
    for ids in routing.expert_ids.tolist():
        assert len(set(ids) & set(range(num_experts))) == params.per_token


@needs_real_kernels
def test_sorting_is_stable_and_leaves_out_what_is_out_of_range():
    ids = torch.randint(-2, 9, (1500, 3), dtype=torch.int32)  # That takes several passes.
    ids[ids == 4] = 5  # One expert gets nothing.
    pairs = sort_pairs(Chip.of(DEVICE), ids.to(DEVICE), num_experts=7)
    expected = [(ids.flatten() == expert).nonzero()[:, 0].tolist() for expert in range(7)]
    starts = pairs.starts.tolist()
    assert [pairs.order[starts[i] : starts[i + 1]].tolist() for i in range(7)] == expected


def random_matrix(form, outputs, inputs):
    """Returns a weight that keeps the size of its inputs, so that every expert's term shows."""
    if form in ("float", "int8"):
        values = torch.randn(outputs, inputs) / inputs**0.5
        return round_to_int8(values) if form == "int8" else values.bfloat16().float()
    if form == "act-order":
        order = torch.randperm(inputs).int()
        return replace(random_matrix("AWQ", outputs, inputs), input_order=order)
    weight = random_form(form, outputs, inputs)
    gain = dequantize(weight).norm() / outputs**0.5

    def shrink(levels):
        return tuple(replace(each, values=each.values / gain) for each in levels[:1]) + levels[1:]

    return replace(weight, scales=shrink(weight.scales), offsets=shrink(weight.offsets))


class Layer:
    """The same experts for `kernels` and for the reference. A gate_up is a list of segments."""

    def __init__(self, kernels, gate_ups, downs, has_bias=False):
        self.kernels = kernels

        def pack(weight):
            """Returns the matrix for `kernels`, and the one for the reference."""
            values = dequantize(weight)
            bias = torch.randn(len(values)).bfloat16().float() if has_bias else None
            own = weight.to(kernels.activation_dtype) if torch.is_tensor(weight) else weight
            return kernels.pack(own, bias), REFERENCE.pack(values, bias)

        def fuse(segments):
            sides = zip(*map(pack, segments), strict=True)
            return [FusedMatrix(each) if len(each) > 1 else each[0] for each in sides]

        own_gate_ups, reference_gate_ups = zip(*map(fuse, gate_ups), strict=True)
        own_downs, reference_downs = zip(*map(pack, downs), strict=True)
        self.weights = kernels.stack_experts(own_gate_ups, own_downs)
        self.reference = REFERENCE.stack_experts(reference_gate_ups, reference_downs)

    @classmethod
    def random(cls, kernels, form, experts=3, hidden=144, inner=32, has_bias=False):
        gate_ups = [[random_matrix(form, 2 * inner, hidden)] for _ in range(experts)]
        downs = [random_matrix(form, hidden, inner) for _ in range(experts)]
        return cls(kernels, gate_ups, downs, has_bias)

    def inputs(self, tokens, per_token=2):
        """Returns x and a routing, in which the first expert is far more popular than the rest."""
        x = torch.randn(tokens, self.weights.downs[0].outputs).to(self.kernels.activation_dtype)
        logits = torch.randn(tokens, len(self.weights.downs))
        logits[:, 0] += 2
        _, expert_ids = route(logits, RoutingParams(per_token))
        return x, Routing(torch.rand(tokens, per_token) + 0.5, expert_ids)

    def run(self, x, routing, activation="silu", shared=None):
        routing = Routing(*(each.to(DEVICE) for each in routing))
        if shared:
            shared = SharedExpertOutput(*(t if t is None else t.to(DEVICE) for t in shared))
        return self.kernels.experts(x.to(DEVICE), self.weights, routing, activation, shared).cpu()

    def check(self, x, routing, activation="silu", shared=None, max_error=0):
        actual = self.run(x, routing, activation, shared)
        expected = mix_experts(REFERENCE, x.float(), self.reference, routing, activation, shared)
        assert_rows_close(actual, expected, max_error)


def assert_rows_close(actual, expected, max_error=0):
    """Allows for rounding the weights and each of the four results on a token's way."""
    max_error = max(max_error, 4 * torch.finfo(actual.dtype).eps, 1e-5)
    assert ((actual - expected).norm(dim=1) <= max_error * expected.norm(dim=1)).all()


@pytest.mark.parametrize("activation", ["silu", "gelu_tanh"])
def test_sizes_that_fill_no_tile_with_biases(kernels, activation):
    layer = Layer.random(kernels, "float", experts=5, hidden=72, inner=37, has_bias=True)
    layer.check(*layer.inputs(19), activation)  # The first expert has a second tile.


@pytest.mark.parametrize("form", ["float", "MXFP4"])
def test_clamped_swiglu_with_biases(half, form):
    layer = Layer.random(half, form, hidden=160, has_bias=True)
    activation = ClampedSwiGLU(alpha=1.702, limit=1.0)
    x, routing = layer.inputs(3)
    layer.check(x, routing, activation)
    x[0, 0] = math.nan  # The clamps must not turn it into a number.
    assert layer.run(x[:1], Routing(*(each[:1] for each in routing)), activation).isnan().all()


@pytest.mark.parametrize("form", [*FORMS, "int8", "act-order"])
def test_every_form(half, form):
    layer = Layer.random(half, form, experts=2, inner=16)
    x, _ = layer.inputs(2)
    layer.check(x, Routing(torch.ones(2, 1), ints([1, 1])[:, None]))


@pytest.mark.parametrize("form", ["float", "Q4_K"])
def test_one_token_with_split_k(half, form):
    layer = Layer.random(half, form, hidden=528, has_bias=True)
    layer.check(*layer.inputs(1))


@pytest.mark.parametrize("form", ["float", "Q4_K"])
def test_medium_tiles(half, form):
    layer = Layer.random(half, form)
    layer.check(*layer.inputs(20))


# The error that 8-bit activations may cause in a token's result.
W8A8_ERRORS = {"int8": 0.05, "FP8 by 128": 0.2}


@pytest.mark.parametrize("form", ["float", "Q4_K", *W8A8_ERRORS])
def test_large_tiles(either_chip, form):
    """A large tile's rows cost the interpreter nothing, but each token's sum is a program."""
    layer = Layer.random(either_chip, form, experts=2, inner=16)
    layer.check(*layer.inputs(65), max_error=W8A8_ERRORS.get(form, 0))


def test_segments_and_experts_may_differ_in_type(half):
    def segments(*forms_and_outputs):
        return [random_matrix(form, outputs, 528) for form, outputs in forms_and_outputs]

    gate_ups = [
        segments(("Q4_K", 16), ("float", 7), ("Q6_K", 9)),
        segments(("Q4_K", 32)),
        segments(("Q4_K", 16), ("act-order", 16)),
        segments(("Q4_K", 32)),
    ]
    downs = [random_matrix(form, 528, 16) for form in ("float", "Q6_K", "float", "Q6_K")]
    layer = Layer(half, gate_ups, downs)
    assert (len(layer.weights.gate_up_stacks), len(layer.weights.down_stacks)) == (5, 2)
    x, _ = layer.inputs(2)
    layer.check(x, Routing(torch.ones(2, 2), ints([3, 0, 2, 1]).view(2, 2)))
    # A single tile would get split-K, if its stack had every expert.
    layer.check(x[:1], Routing(torch.ones(1, 1), ints([0])[None]))


@needs_real_kernels
def test_shards_of_reordered_inputs_may_differ_in_their_columns(half):
    downs = [random_matrix("act-order", 48, 384) for _ in range(3)]
    # The first expert's shard is one whole group. The others have a part of each group.
    downs[0] = replace(downs[0], input_order=torch.arange(384).flip(0).int())
    downs = [each.select_inputs(range(128)) for each in downs]
    assert [each.columns for each in downs] == [128, 192, 192]
    layer = Layer(half, [[random_matrix("float", 256, 48)] for _ in downs], downs)
    assert len(layer.weights.down_stacks) == 1
    x, routing = layer.inputs(2, per_token=3)
    layer.check(x, routing)
    # Each expert's own matrices are still ordinary ones, which `linear` can multiply by.
    on_device = Routing(*(each.to(DEVICE) for each in routing))
    one_by_one = mix_experts(half, x.to(DEVICE), layer.weights, on_device, "silu")
    assert_rows_close(layer.run(x, routing), one_by_one.cpu().float())


@pytest.mark.parametrize("is_gated", [False, True])
def test_a_shared_expert(kernels, dtype, is_gated):
    layer = Layer.random(kernels, "float", hidden=48)
    gate_logits = torch.randn(2, 1).to(dtype) if is_gated else None
    shared = SharedExpertOutput(torch.randn(2, 48).to(dtype), gate_logits)
    layer.check(*layer.inputs(2), shared=shared)


def test_terms_are_added_in_the_order_of_the_routing_with_the_shared_one_last(half):
    """Two huge terms cancel exactly, and swallow whatever was added before they did."""
    layer = Layer.random(half, "float", hidden=48)
    x = layer.inputs(1)[0].repeat(3, 1)
    huge = 2.0**60
    weights = torch.tensor([[1, huge, -huge], [huge, -huge, 1], [0, 0, 1]])
    routing = Routing(weights, ints([1, 0, 0, 0, 0, 1, 0, 0, 1]).view(3, 3))
    shared = torch.ones_like(x)
    swallowed, kept, alone = layer.run(x, routing, shared=SharedExpertOutput(shared))
    assert torch.equal(swallowed, shared[0])
    assert torch.equal(kept, alone)
    assert not torch.equal(kept, swallowed)


@pytest.mark.parametrize("form", ["float", "act-order"])
def test_an_id_out_of_range_adds_nothing_and_a_nan_spoils_only_its_token(half, form):
    layer = Layer.random(half, form)
    x, _ = layer.inputs(4)
    expert_ids = ints([1, 3, -1, 1, 2**31 - 1, -(2**31), 1, 0]).view(4, 2)
    exists = (expert_ids >= 0) & (expert_ids < 3)
    routing = Routing(torch.where(exists, 1, math.nan), expert_ids)
    x[3, -1] = math.nan
    expected = mix_experts(REFERENCE, x.float(), layer.reference, routing, "silu")
    actual = layer.run(x, routing)
    assert not actual[2].any()
    assert_rows_close(actual[:3], expected[:3])
    assert actual[3].isnan().all()


@needs_real_kernels  # A rehearsal keeps the matrices, for the reference.
@pytest.mark.parametrize("form", ["float", "act-order"])
def test_stacking_lets_the_packed_matrices_go(half, form):
    weight = random_matrix(form, 32, 128)
    matrices = [half.pack(weight) for _ in range(4)]
    tensors = [value for each in matrices for value in vars(each).values()]
    tensors += [factor for each in matrices for factor in getattr(each, "factors", ())]
    references = [weakref.ref(each) for each in tensors if torch.is_tensor(each)]
    num_bytes = matrices[0].nbytes
    weights = half.stack_experts(matrices[:2], matrices[2:])
    del matrices, tensors
    assert [each() for each in references] == [None] * len(references)
    assert [each.nbytes for each in weights.gate_ups + weights.downs] == [num_bytes] * 4


@needs_full_size
@pytest.mark.parametrize("form", production.EXPERT_FORMS)
def test_at_the_size_of_a_real_expert(half, form):
    """benchmarks/gpu/experts.py checks whole layers of them."""
    layer = Layer.random(half, form, experts=3, hidden=2048, inner=768)
    for tokens in 1, 12, 90, 300:
        max_error = W8A8_ERRORS.get(form, 0) if tokens == 300 else 0
        activation = production.usual_activation(form)
        layer.check(*layer.inputs(tokens), activation, max_error=max_error)


@needs_full_size
@pytest.mark.parametrize("router", production.ROUTERS)
def test_the_routers_of_real_models(half, router):
    num_experts, params, has_shared_expert = production.ROUTERS[router]
    # These logits are exact in 16 bits, and no two of a token are close.
    logits = torch.rand(300, num_experts).argsort() / 64 - 2
    check_route(half, logits.to(HALF), params)
    layer = Layer.random(half, "float", num_experts, hidden=64)
    x, routing = layer.inputs(100, params.per_token)
    layer.check(x, routing, shared=SharedExpertOutput(x) if has_shared_expert else None)


@needs_gpu
def test_a_graph_follows_the_current_routing(half):
    layer = Layer.random(half, "AWQ", experts=16, hidden=2048, inner=256)
    x = torch.zeros(3, 2048, dtype=HALF, device=DEVICE)

    def step():
        return half.experts(x, layer.weights, half.route(x[:, :16], RoutingParams(2)), "silu")

    replay = half.capture(step)
    for _ in range(20):
        x.normal_()
        assert torch.equal(replay(), step())
