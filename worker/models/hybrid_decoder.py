"""The decoder of Qwen3.5 and Qwen3-Next, in which most layers are recurrent."""

from nanoserve.worker.models.attention import GatedAttention, TokenMixer
from nanoserve.worker.models.config import ModelConfig
from nanoserve.worker.models.decoder import Decoder
from nanoserve.worker.models.delta_net import GatedDeltaNet
from nanoserve.worker.models.families.qwen_hybrid import HybridConfig
from nanoserve.worker.models.parts import Parts


class HybridDecoder(Decoder):
    """Each layer has a gated delta net or gated attention, in place of plain attention."""

    def __init__(self, parts: Parts, config: HybridConfig) -> None:
        super().__init__(parts, config)
        parts.ignore(r"(^|\.)mtp\.")  # the head for multi-token prediction

    def _build_mixer(self, parts: Parts, config: ModelConfig, name: str, layer: int) -> TokenMixer:
        assert isinstance(config, HybridConfig)
        if layer in config.delta_net.layers:
            return GatedDeltaNet(parts, config, name, layer)
        return GatedAttention(parts, config, name, layer)
