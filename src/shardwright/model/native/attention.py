"""Grouped-query and multi-head latent attention. Both map [T, hidden size] to the same shape."""

import torch
from torch import Tensor, nn

from shardwright.architectures.model_config import LatentAttentionConfig, ModelConfig
from shardwright.kernels.attention import AttentionMask, select_heads
from shardwright.model.layers import Linear, Norm
from shardwright.model.native.rotary import RotaryAngles, apply_rotary
from shardwright.model.parallel_hooks import ParallelHooks


class Attention(nn.Module):
    """Grouped-query attention, with optional normalization of queries and keys."""

    def __init__(self, config: ModelConfig, hooks: ParallelHooks) -> None:
        super().__init__()
        self.hooks = hooks
        self.head_dim, self.qk_norm = config.head_dim, config.qk_norm
        self.scale, self.soft_cap = config.attention_scale, config.attention_soft_cap
        query_size = config.head_count * config.head_dim
        key_size = config.kv_head_count * config.head_dim
        self.q_proj = Linear(config.hidden_size, query_size, config.qkv_bias)
        self.k_proj = Linear(config.hidden_size, key_size, config.qkv_bias)
        self.v_proj = Linear(config.hidden_size, key_size, config.qkv_bias)
        self.o_proj = Linear(query_size, config.hidden_size, config.out_bias)
        if config.qk_norm:
            self.q_norm = Norm(
                query_size if config.qk_norm == "all" else config.head_dim, "rms", config.norm_eps
            )
            self.k_norm = Norm(
                key_size if config.qk_norm == "all" else config.head_dim, "rms", config.norm_eps
            )
        # If the KV heads are replicated over tp: those that this rank's query heads use.
        self.kv_head_indices: tuple[int, ...] = ()

    def forward(self, x: Tensor, angles: RotaryAngles | None, mask: AttentionMask) -> Tensor:
        x = self.hooks.tp.gather_tokens(x)
        q, k, v = self.q_proj(x), self.k_proj(x), self.v_proj(x)
        if self.qk_norm == "all":
            q, k = self.q_norm(q), self.k_norm(k)
        q, k, v = (y.view(len(x), -1, self.head_dim) for y in (q, k, v))
        k, v = select_heads(k, self.kv_head_indices), select_heads(v, self.kv_head_indices)
        if self.qk_norm == "head":
            q, k = self.q_norm(q), self.k_norm(k)
        if angles is not None:
            q, k = apply_rotary(q, angles), apply_rotary(k, angles)
        out = self.hooks.cp.compute_attention(q, k, v, mask, self.scale, self.soft_cap)
        return self.o_proj(out.flatten(1), self.hooks.tp.scatter_tokens)


class LatentAttention(nn.Module):
    """Multi-head latent attention, as in DeepSeek-V3."""

    def __init__(
        self, config: ModelConfig, latent: LatentAttentionConfig, hooks: ParallelHooks
    ) -> None:
        super().__init__()
        self.hooks, self.latent = hooks, latent
        self.scale = config.attention_scale
        self.non_rotary_dim = config.head_dim - latent.rotary_dim
        if latent.q_rank:
            self.q_a_proj = Linear(config.hidden_size, latent.q_rank, config.qkv_bias)
            self.q_a_layernorm = Norm(latent.q_rank, "rms", 1e-6)
            self.q_b_proj = Linear(latent.q_rank, config.head_count * config.head_dim)
        else:
            self.q_proj = Linear(config.hidden_size, config.head_count * config.head_dim)
        self.kv_a_proj_with_mqa = Linear(
            config.hidden_size, latent.kv_rank + latent.rotary_dim, config.qkv_bias
        )
        self.kv_a_layernorm = Norm(latent.kv_rank, "rms", 1e-6)
        self.kv_b_proj = Linear(
            latent.kv_rank, config.head_count * (self.non_rotary_dim + latent.v_dim)
        )
        self.o_proj = Linear(config.head_count * latent.v_dim, config.hidden_size, config.out_bias)

    @property
    def query_projection(self) -> Linear:
        return self.q_b_proj if self.latent.q_rank else self.q_proj

    def forward(self, x: Tensor, angles: RotaryAngles, mask: AttentionMask) -> Tensor:
        latent, non_rotary_dim = self.latent, self.non_rotary_dim
        kv, k_rotary = self.kv_a_proj_with_mqa(x).split([latent.kv_rank, latent.rotary_dim], 1)
        q = self.q_a_layernorm(self.q_a_proj(x)) if latent.q_rank else x
        # The tokens are gathered here, where their representation is smallest.
        compressed = self.hooks.tp.gather_tokens(
            torch.cat([q, self.kv_a_layernorm(kv), k_rotary], 1)
        )
        q, kv, k_rotary = compressed.split([q.shape[1], latent.kv_rank, latent.rotary_dim], 1)

        q = self.query_projection(q).unflatten(1, (-1, non_rotary_dim + latent.rotary_dim))
        kv = self.kv_b_proj(kv).unflatten(1, (-1, non_rotary_dim + latent.v_dim))
        k, v = kv.split([non_rotary_dim, latent.v_dim], 2)
        q_non_rotary, q_rotary = q[..., :non_rotary_dim], q[..., non_rotary_dim:]
        q = torch.cat([q_non_rotary, apply_rotary(q_rotary, angles, latent.is_interleaved)], 2)
        k_rotary = apply_rotary(k_rotary[:, None], angles, latent.is_interleaved)
        k = torch.cat([k, k_rotary.expand(-1, k.shape[1], -1)], 2)
        out = self.hooks.cp.compute_attention(q, k, v, mask, self.scale, 0.0)
        return self.o_proj(out.flatten(1), self.hooks.tp.scatter_tokens)
