"""What checkpoints call a decoder layer's modules, and which of them they fuse or stack."""

from collections.abc import Callable
from dataclasses import dataclass

from nanoserve.worker.distributed.shards import Shard, fused

# The prefixes of the tensors' names. The last two are for checkpoints with a vision tower.
_ROOTS = "model", "language_model.model", "model.language_model"
# The projections that decide how much a delta net writes and forgets. They are tiny and sensitive.
DELTA_NET_GATES = ".in_proj_a.weight", ".in_proj_b.weight", ".in_proj_ba.weight"


@dataclass(frozen=True)
class MlpNames:
    """The names of a gated MLP's module, and of the projections in it.

    If `gate` and `up` are the same name, one matrix holds the gate's rows and then the other's.
    """

    module: str
    gate: str = "gate_proj"
    up: str = "up_proj"
    down: str = "down_proj"


@dataclass(frozen=True)
class ExpertNames:
    """The names of the routed experts' tensors, within the module of a mixture of experts.

    `{}` stands for an expert's number. Without it the experts are stacked: each name is one tensor
    of [experts, outputs, inputs]. `gate` and `up` may be the same name, as in MlpNames.
    """

    gate: str
    up: str
    down: str

    @property
    def is_stacked(self) -> bool:
        return "{}" not in self.down


SEPARATE_EXPERTS = ExpertNames(
    "experts.{}.gate_proj.weight", "experts.{}.up_proj.weight", "experts.{}.down_proj.weight"
)
# transformers 5 holds every family's experts so, and saves them so with save_original_format=False.
STACKED_EXPERTS = ExpertNames("experts.gate_up_proj", "experts.gate_up_proj", "experts.down_proj")
_USUAL_ROUTER = "mlp.gate"


@dataclass(frozen=True)
class TensorNames:
    """How a family's maker names the modules within a layer.

    A mixture of experts has several spellings in circulation, so the checkpoint decides. The
    maker's is tried first, and every family may also use `mlp.gate` and the two layouts above.
    """

    has_fused_qkv: bool = False  # qkv_proj holds the queries, the keys and the values
    mlp: MlpNames = MlpNames("mlp")
    routers: tuple[str, ...] = (_USUAL_ROUTER,)  # the first part of each is the mixture's module
    experts: ExpertNames = SEPARATE_EXPERTS
    # gpt-oss's stacks are [experts, inputs, outputs], with the outputs of gate and up in turns.
    has_transposed_experts: bool = False
    selection_bias: str = "e_score_correction_bias"  # within the router
    shared_expert: MlpNames = MlpNames("mlp.shared_expert")
    shared_gate: str = "mlp.shared_expert_gate"

    def find_router(self, layer: str, has: Callable[[str], bool]) -> tuple[str, str]:
        """Returns the full names of the mixture's module and of its router.

        `layer` is the layer's full name, and `has` says whether the checkpoint has a tensor.
        """
        spellings = *self.routers, _USUAL_ROUTER
        router = next((each for each in spellings if has(f"{layer}.{each}.weight")), spellings[0])
        return f"{layer}.{router.partition('.')[0]}", f"{layer}.{router}"

    def find_experts(self, module: str, has: Callable[[str], bool]) -> ExpertNames:
        """`module` is the mixture's full name. Where none fits, errors use the maker's names."""
        spellings = self.experts, SEPARATE_EXPERTS, STACKED_EXPERTS
        stored = (each for each in spellings if has(f"{module}.{each.down.format(0)}"))
        return next(stored, self.experts)


def find_root(has: Callable[[str], bool]) -> tuple[str, str]:
    """Returns the name of the module that holds the layers, and that of the LM head."""
    root = next((root for root in _ROOTS if has(f"{root}.norm.weight")), _ROOTS[0])
    return root, "language_model.lm_head" if root == "language_model.model" else "lm_head"


def gate_and_up(
    module: str, names: MlpNames | ExpertNames, inner: Shard
) -> list[tuple[str, Shard]]:
    """The full name of each of the two projections, with this rank's rows of it."""
    if names.gate == names.up:
        return fused(f"{module}.{names.gate}", inner, inner)
    return [(f"{module}.{names.gate}", inner), (f"{module}.{names.up}", inner)]
