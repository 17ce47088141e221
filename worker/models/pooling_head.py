"""The layers that turn a prompt's hidden states into an embedding or a score."""

from collections.abc import Callable, Mapping
from functools import partial

from torch import Tensor

from nanoserve.worker.loading.pooling_config import DenseModule, PoolingConfig
from nanoserve.worker.loading.weights import Weights
from nanoserve.worker.models.parts import Parts


class PoolingHead:
    """Pools the tokens of each prompt into one vector, and applies the modules to that.

    The modules are small and their errors go straight into the result, so they are neither sharded
    nor quantized.
    """

    def __init__(
        self, parts: Parts, pooling: PoolingConfig, module_weights: Mapping[str, Weights]
    ) -> None:
        """`module_weights` has a reader for each module that has a file of its own."""
        assert pooling.mode is not None
        self._kernels = parts.kernels
        self._mode = pooling.mode
        self._max_size = pooling.max_size
        self._modules: list[Callable[[Tensor], Tensor]] = []
        for module in pooling.modules:
            if isinstance(module, DenseModule):
                weights = module_weights[module.filename] if module.filename else parts.weights
                self._modules.append(_load_dense(parts, module, weights))
            else:
                self._modules.append(parts.kernels.l2_normalize)

    def __call__(self, hidden: Tensor, starts: Tensor, ends: Tensor) -> Tensor:
        """Returns [prompts, pooled size]. A prompt's tokens are hidden[start:end]."""
        x = self._kernels.pool(hidden, starts, ends, self._mode)
        for module in self._modules:
            x = module(x)
        return x[:, : self._max_size]


def _load_dense(parts: Parts, module: DenseModule, weights: Weights) -> Callable[[Tensor], Tensor]:
    outputs = range(module.outputs)
    shape = module.outputs, module.inputs
    weight = weights.read_matrix(f"{module.name}.weight", shape, outputs, range(module.inputs))
    bias = None
    if module.has_bias:
        bias = weights.read(f"{module.name}.bias", shape[:1], outputs).float().clone()
    matrix = parts.pack(weight, bias, may_quantize=False)
    return partial(parts.kernels.linear, weight=matrix, activation=module.activation)
