"""The decoder of most built-in families. families/ describes each one as a ModelConfig."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from nanoserve.common.errors import NanoserveError, Reason
from nanoserve.kernels.batch import Batch
from nanoserve.kernels.layer_types import NormParams
from nanoserve.worker.models.attention import Attention, TokenMixer
from nanoserve.worker.models.config import ModelConfig
from nanoserve.worker.models.layers import load_norm
from nanoserve.worker.models.mlp import FeedForward
from nanoserve.worker.models.moe import MixtureOfExperts
from nanoserve.worker.models.naming import find_root
from nanoserve.worker.models.parts import Parts
from nanoserve.worker.models.vocabulary import Vocabulary


class Sublayer(NamedTuple):
    """Half of a decoder layer. Its update of the residual is post_norm(module(pre_norm(x)))."""

    name: str
    pre_norm: NormParams
    module: TokenMixer | FeedForward | MixtureOfExperts
    post_norm: NormParams | None = None


class Decoder:
    """The layers of one pipeline stage, between the embedding and the final norm."""

    def __init__(self, parts: Parts, config: ModelConfig) -> None:
        # Every family sets `rope`. Without it, this is a plug-in that kept the default model_class.
        if config.rope is None:
            message = "a plug-in's ModelConfig must name its model_class"
            raise NanoserveError(Reason.UNSUPPORTED_MODEL, message)
        root, lm_head = find_root(parts.has)
        prefix = f"{root}."
        if config.pooling:
            parts.ignore(rf"^({lm_head}|score)\.")
            if not parts.has(f"{prefix}norm.weight"):  # It was saved without a head.
                prefix = ""
        self.kernels = parts.kernels
        self.update_scale = config.update_scale
        self._is_last_stage = parts.group.is_last_stage
        output = None if config.pooling else lm_head
        self.vocabulary = Vocabulary(parts, config, f"{prefix}embed_tokens", output)
        self.vocabulary.accept_adapters(parts, f"{prefix}embed_tokens", lm_head)
        self.sublayers: list[Sublayer] = []
        for layer in parts.layers:
            self.sublayers += self._build_layer(parts, config, f"{prefix}layers.{layer}", layer)
        for layer in range(config.num_layers, config.num_layers + config.num_mtp_layers):
            parts.ignore(rf"^{root}\.layers\.{layer}\.")
        norm = load_norm(parts, config, f"{prefix}norm", config.hidden_size)
        # The LM head is linear, so dividing its input divides the logits, at no cost in a step.
        self.norm = NormParams(norm.weight / config.logits_divisor, norm.epsilon)

    def __call__(self, batch: Batch) -> Tensor:
        """Returns the final hidden states, or on an earlier stage the residual for the next."""
        residual = self._input(batch)
        update = self.run(self.sublayers, residual, None, batch)
        # This also adds the last update to `residual`, so every stage needs the call.
        hidden = self.add_and_norm(update, residual, self.norm)
        return hidden if self._is_last_stage else residual

    def hidden_states_of(self, rows: Tensor, batch: Batch) -> Tensor:
        """Returns `self(batch)[rows]`, on the last stage and for a batch without adapters.

        No attention follows the last MLP, so that need not run for the other tokens.
        """
        residual = self._input(batch)
        *earlier, last_mlp = self.sublayers
        update = self.run(earlier, residual, None, batch)
        assert update is not None
        if len(rows) == 0:
            return residual[:0]
        residual = self.kernels.take_rows(residual, rows)
        update = self.run([last_mlp], residual, self.kernels.take_rows(update, rows), batch)
        return self.add_and_norm(update, residual, self.norm)

    def run(
        self, sublayers: Sequence[Sublayer], residual: Tensor, update: Tensor | None, batch: Batch
    ) -> Tensor | None:
        """Runs the sublayers, adding to `residual` in place.

        Each addition is fused with the norm after it. So `update` is the output of the sublayer
        before these, still to be added, and the last one's output is returned in the same way.
        """
        for _, pre_norm, module, post_norm in sublayers:
            update = module(self.add_and_norm(update, residual, pre_norm), batch)
            if post_norm:
                update = self.kernels.add_rms_norm(None, update, post_norm)
        return update

    def add_and_norm(self, update: Tensor | None, residual: Tensor, norm: NormParams) -> Tensor:
        """Adds a sublayer's output to `residual` in place, and returns the sum's norm."""
        return self.kernels.add_rms_norm(update, residual, norm, self.update_scale)

    def _input(self, batch: Batch) -> Tensor:
        """The residual that this stage starts from."""
        if batch.residual is None:
            return self.vocabulary.embed(batch.token_ids, batch)
        return batch.residual

    def _build_layer(
        self, parts: Parts, config: ModelConfig, name: str, layer: int
    ) -> list[Sublayer]:
        def norm(place: str) -> NormParams:
            return load_norm(parts, config, f"{name}.{place}_layernorm", config.hidden_size)

        mixer = self._build_mixer(parts, config, name, layer)
        mlp: FeedForward | MixtureOfExperts
        if config.experts and layer in config.experts.layers:
            mlp = MixtureOfExperts(parts, config, config.experts, name)
        else:
            mlp_names = config.tensor_names.mlp
            mlp = FeedForward(parts, config, name, mlp_names, config.intermediate_size)
        if config.output_norms:
            return [
                Sublayer(mixer.name, norm("input"), mixer, norm("post_attention")),
                Sublayer(mlp.name, norm("pre_feedforward"), mlp, norm("post_feedforward")),
            ]
        return [
            Sublayer(mixer.name, norm("input"), mixer),
            Sublayer(mlp.name, norm("post_attention"), mlp),
        ]

    def _build_mixer(self, parts: Parts, config: ModelConfig, name: str, layer: int) -> TokenMixer:
        return Attention(parts, config, name, layer)
