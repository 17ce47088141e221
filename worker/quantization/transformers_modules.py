"""Lists the matrices that may be quantized in a model of the transformers back end."""

from torch import nn

from nanoserve.worker.loaded_model import LoadedModel
from nanoserve.worker.models.transformers_model.skeleton import Skeleton
from nanoserve.worker.models.transformers_model.tensors import StoredTensors


def linear_modules(loaded: LoadedModel) -> dict[str, str]:
    """Maps each linear layer's stored weight to its module, which transformers may have renamed.

    compressed-tensors stores only an `nn.Linear`, so GPT-2's transposed layers are left out. So are
    routers and all else that the back end did not read as a matrix, and the LM head.
    """
    skeleton = Skeleton(loaded.config.extra)
    tensors = StoredTensors(loaded.parts, skeleton)
    modules = {}
    for name, module in skeleton.body_modules():
        stored_name = tensors.stored_name(f"{name}.weight")
        if type(module) is nn.Linear and stored_name in loaded.parts.matrix_names:
            modules[stored_name] = name
    return modules
