"""The decoder, or one pipeline stage of it."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from shardwright.architectures.model_config import ModelConfig
from shardwright.kernels.attention import AttentionMask
from shardwright.layout.stages import Stage
from shardwright.model.batch import TokenBatch
from shardwright.model.layers import MLP, Embedding, Linear, Norm
from shardwright.model.lora import add_adapters
from shardwright.model.native import rotary
from shardwright.model.native.attention import Attention, LatentAttention
from shardwright.model.native.experts import MixtureOfExperts, Routing
from shardwright.model.output import ModelOutput
from shardwright.model.parallel_hooks import ParallelHooks
from shardwright.model.spec import LossFunction
from shardwright.settings.schema import Settings


class DecoderBlock(nn.Module):
    """One transformer layer: attention, then an MLP or a mixture of experts."""

    def __init__(
        self, config: ModelConfig, layer_index: int, settings: Settings, hooks: ParallelHooks
    ) -> None:
        super().__init__()

        def create_norm(is_present: bool) -> nn.Module:
            if is_present:
                return Norm(config.hidden_size, config.norm, config.norm_eps)
            return nn.Identity()

        experts, dropout = config.get_layer_experts(layer_index), settings.model.dropout
        self.hooks = hooks
        self.window = config.sliding_windows[layer_index]
        self.attn_norm = create_norm(config.has_input_norms)
        self.attn_out_norm = create_norm(config.has_output_norms)
        self.self_attn = (
            LatentAttention(config, config.latent, hooks)
            if config.latent
            else Attention(config, hooks)
        )
        self.mlp_norm = create_norm(config.has_input_norms)
        self.mlp_out_norm = create_norm(config.has_output_norms)
        self.mlp = (
            MixtureOfExperts(config, experts, settings, hooks)
            if experts
            else MLP(config, config.intermediate_size, hooks)
        )
        self.dropout = nn.Dropout(dropout) if dropout else nn.Identity()
        # `transform_decoder` replaces this with a compiled or recomputed version.
        self.static_forward: Callable[..., Any] = DecoderBlock.compute_static_part
        self.router_statistics: Tensor | None = None  # summed over a step

    def forward(self, x: Tensor, angles: rotary.RotaryAngles | None, batch: TokenBatch) -> Tensor:
        """[T, hidden size] -> [T, hidden size]"""
        mask = batch.attention_masks[self.window]
        if not isinstance(self.mlp, MixtureOfExperts):
            return self.static_forward(self, x, angles, mask)
        token_indices = self.hooks.tp.select_local_tokens(batch.token_indices)
        x, mlp_input, shared, routing = self.static_forward(
            self, x, angles, mask, token_indices, batch.token_mask, batch.auxiliary_scales
        )
        if self.training:
            previous = 0 if self.router_statistics is None else self.router_statistics
            self.router_statistics = routing.statistics.detach() + previous
        routed = self.mlp.experts(mlp_input, routing.expert_indices, routing.weights)
        return x + self.dropout(routed if shared is None else routed + shared)

    def compute_static_part(
        self,
        x: Tensor,
        angles: rotary.RotaryAngles | None,
        mask: AttentionMask,
        *router_inputs: Tensor,
    ) -> Tensor | tuple[Tensor, Tensor, Tensor | None, Routing]:
        """Run all but the routed experts. The shapes are static, so this compiles as one graph."""
        x = x + self.dropout(self.attn_out_norm(self.self_attn(self.attn_norm(x), angles, mask)))
        mlp_input = self.mlp_norm(x)
        if isinstance(self.mlp, MixtureOfExperts):
            shared = None if self.mlp.shared_experts is None else self.mlp.shared_experts(mlp_input)
            return x, mlp_input, shared, self.mlp.router(mlp_input, *router_inputs)
        return x + self.dropout(self.mlp_out_norm(self.mlp(mlp_input)))


class Decoder(nn.Module):
    """The layers of `stage`. The first stage has the embedding, and the last the output head."""

    def __init__(
        self,
        config: ModelConfig,
        settings: Settings,
        stage: Stage,
        hooks: ParallelHooks,
        compute_loss: LossFunction,
    ) -> None:
        """Build `stage` on the meta device, so that no rank allocates more than its shards."""
        super().__init__()
        self.config, self.stage = config, stage
        self.hooks, self.compute_loss = hooks, compute_loss
        with torch.device("meta"):
            if stage.is_first or (stage.is_last and config.has_tied_embeddings):
                self.embed_tokens = Embedding(
                    config.vocab_size,
                    config.hidden_size,
                    config.pad_token_id,
                    config.logit_soft_cap,
                )
            if stage.is_first and config.rope is None:
                self.embed_positions = Embedding(config.context_length, config.hidden_size)
            self.layers = nn.ModuleDict(
                {str(index): DecoderBlock(config, index, settings, hooks) for index in stage.layers}
            )
            if stage.is_last:
                self.norm = Norm(config.hidden_size, config.norm, config.norm_eps)
            if stage.is_last and not config.has_tied_embeddings:
                self.lm_head = Embedding(
                    config.vocab_size, config.hidden_size, logit_cap=config.logit_soft_cap
                )
            add_adapters(self, settings, config.added_token_ids)
        for module in self.modules():
            if isinstance(module, Linear):
                module.gradient_queue = hooks.gradient_queue
        # Backward ends at the first trainable block, but in a pipeline it crosses every stage.
        trainable_layers = (
            index
            for index, block in self.blocks.items()
            if any(parameter.requires_grad for parameter in block.parameters())
        )
        is_pipelined = settings.parallel.pp > 1
        self.first_backward_layer = (
            0 if is_pipelined else next(trainable_layers, config.layer_count)
        )
        rotary_dim = config.latent.rotary_dim if config.latent else config.head_dim
        self.rotary = rotary.RotaryEmbedding(config.rope, rotary_dim) if config.rope else None

    @property
    def blocks(self) -> dict[int, DecoderBlock]:
        return {
            int(index): block
            for index, block in self.layers.items()
            if isinstance(block, DecoderBlock)
        }

    @property
    def vocabulary_embeddings(self) -> list[Embedding]:
        return [getattr(self, name) for name in ("embed_tokens", "lm_head") if hasattr(self, name)]

    def forward(self, x: Tensor, batch: TokenBatch) -> Tensor:
        """Map the previous stage's output `x` to the next stage's input.

        The first stage ignores `x`. The last returns `compute_loss` of its output and `batch`.
        """
        tp = self.hooks.tp
        if self.stage.is_first:
            x = tp.scatter_tokens(self.embed_tokens(batch.tokens))
            if self.config.has_scaled_embedding:
                x = x * torch.tensor(self.config.hidden_size**0.5, dtype=x.dtype).item()
            if self.rotary is None:
                x = x + self.embed_positions(tp.select_local_tokens(batch.positions))
        angles = self.rotary(batch.positions) if self.rotary else None
        for layer_index, block in self.blocks.items():
            if layer_index >= self.first_backward_layer:
                x = _require_gradient(x)
            x = block(x, angles, batch)
        if self.stage.is_last:
            hidden = tp.gather_tokens(self.norm(_require_gradient(x)))
            output = ModelOutput(hidden, self.vocabulary_embeddings[-1], batch, self.hooks)
            return self.compute_loss(output, batch)
        return _require_gradient(x)


def _require_gradient(x: Tensor) -> Tensor:
    """Make `x` require a gradient, as weight gradients are a side effect of input gradients."""
    return x.requires_grad_() if torch.is_grad_enabled() else x


def _compute_fused_loss(output: ModelOutput, _batch: TokenBatch) -> Tensor:
    return output.compute_cross_entropy().scaled_value


def build_unsharded_decoder(config: ModelConfig, settings: Settings) -> Decoder:
    """Return the unsharded model on the meta device. Its loss is the next-token cross-entropy."""
    stage = Stage(0, 0, range(config.layer_count), is_first=True, is_last=True)
    return Decoder(config, settings, stage, ParallelHooks(), _compute_fused_loss)
