"""Lists the matrices of a model that may be quantized, and tells their roles by their names."""

from collections.abc import Mapping

from nanoserve.worker.loaded_model import LoadedModel
from nanoserve.worker.models.config import ModelConfig
from nanoserve.worker.models.decoder import Decoder
from nanoserve.worker.models.moe import MixtureOfExperts
from nanoserve.worker.models.naming import SEPARATE_EXPERTS, STACKED_EXPERTS, TensorNames

# By tensor name. A shape is [outputs, inputs], or [experts, outputs, inputs] for stacked experts.
Shapes = Mapping[str, tuple[int, ...]]

VOCABULARY = "vocabulary"  # the name under which the embedding and the LM head count as one layer


def matrices_by_layer(loaded: LoadedModel, decoder: Decoder) -> dict[str, Shapes]:
    """A layer here is a sublayer of the decoder, or VOCABULARY. Routers and gates stay exact."""
    names = loaded.config.tensor_names
    layer_of_module = {}
    gates = set()
    for sublayer in decoder.sublayers:
        layer_of_module[sublayer.name] = sublayer.name
        if isinstance(sublayer.module, MixtureOfExperts):
            parent = sublayer.name.rpartition(".")[0]
            _, router = names.find_router(parent, loaded.parts.has)
            gates |= {f"{router}.weight", f"{parent}.{names.shared_gate}.weight"}
            if shared := sublayer.module.shared:
                layer_of_module[shared.name] = sublayer.name

    shapes = loaded.parts.weights.stored_shapes()
    layers: dict[str, dict[str, tuple[int, ...]]] = {VOCABULARY: {}}
    layers |= {sublayer.name: {} for sublayer in decoder.sublayers}
    for name in loaded.parts.matrix_names:
        if name not in gates:
            owners = (each for path, each in layer_of_module.items() if name.startswith(f"{path}."))
            layers[next(owners, VOCABULARY)][name] = shapes[name]
    return dict(layers)


def plain_modules(config: ModelConfig, matrices: Shapes) -> dict[str, str]:
    """Maps a native model's matrices to their modules, but for experts, routers and vocabulary."""
    left_out = "embed_tokens", "lm_head", *config.tensor_names.routers
    modules = {name: name.removesuffix(".weight") for name in matrices}
    return {
        name: module
        for name, module in modules.items()
        if not module.endswith(left_out) and not is_expert(name, matrices[name])
    }


def is_expert(name: str, shape: tuple[int, ...]) -> bool:
    """Whether a tensor holds one routed expert's matrix, or a stack of them."""
    return ".experts." in name or len(shape) == 3


def is_down_projection(name: str, names: TensorNames) -> bool:
    """Whether a tensor is the second half of an MLP, of a shared expert or of routed experts."""
    endings = [f"{mlp.down}.weight" for mlp in (names.mlp, names.shared_expert)]
    for experts in names.experts, SEPARATE_EXPERTS, STACKED_EXPERTS:
        endings.append(experts.down.rpartition("{}.")[2])
    return any(name.endswith(f".{ending}") for ending in endings)
