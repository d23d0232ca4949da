"""The hyperparameters of a model, as the decoder and the planner use them."""

from dataclasses import dataclass, field
from typing import Literal


@dataclass(frozen=True)
class RopeConfig:
    """Rotary position embeddings. `kind` is default, linear, dynamic, llama3 or yarn."""

    theta: float
    kind: str = "default"
    factor: float = 1.0
    original_context_length: int = 0
    # Frequencies with fewer than `min_rotations` over the original context are divided by `factor`.
    # Those with more than `max_rotations` are unchanged, and those in between are interpolated.
    min_rotations: float = 0.0
    max_rotations: float = 0.0
    truncate: bool = True
    attention_factor: float = 1.0


@dataclass(frozen=True)
class LatentAttentionConfig:
    """DeepSeek's multi-head latent attention, which has low-rank projections for Q, K and V."""

    q_rank: int  # 0 if queries are projected directly
    kv_rank: int
    rotary_dim: int  # the last dimensions of each query and key head; in keys, shared by all heads
    v_dim: int
    is_interleaved: bool  # whether the two dimensions of a rotary pair are adjacent


@dataclass(frozen=True)
class MoeConfig:
    """The mixture-of-experts layers."""

    layer_indices: tuple[int, ...]  # the layers that have experts instead of a dense MLP
    expert_count: int
    top_k: int  # experts selected for each token
    intermediate_size: int
    shared_intermediate_size: int = 0
    normalize_weights: bool = True  # whether a token's routing weights sum to `scaling_factor`
    scaling_factor: float = 1.0
    uses_sigmoid: bool = False  # DeepSeek's router, which has a bias; the others use softmax
    group_count: int = 1
    top_k_groups: int = 1
    balance_weight: float = field(default=0.001, compare=False)  # default of moe.balance_weight


@dataclass(frozen=True)
class ModelConfig:
    """A parsed `config.json`. A checkpoint can be loaded only into a model with an equal config."""

    architecture: str  # the `model_type`
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    head_count: int
    kv_head_count: int
    head_dim: int
    sliding_windows: tuple[int, ...]  # the attention window of each layer; 0 for full attention
    context_length: int
    rope: RopeConfig | None  # None for learned position embeddings
    attention_scale: float
    norm_eps: float
    has_tied_embeddings: bool
    pad_token_id: int | None  # the lookup gives this row no gradient, as in `transformers`
    init_std: float = field(compare=False)
    activation: Literal["silu", "gelu", "gelu_tanh"] = "silu"
    has_gated_mlp: bool = True
    norm: Literal["rms", "rms+1", "layer"] = "rms"
    has_input_norms: bool = True  # before attention and before the MLP
    has_output_norms: bool = False
    qk_norm: Literal["", "head", "all"] = ""  # over each head, or over all heads together
    qkv_bias: bool = False
    out_bias: bool = False
    mlp_bias: bool = False
    has_scaled_embedding: bool = False  # by the square root of `hidden_size`
    attention_soft_cap: float = 0.0  # scores become cap * tanh(score / cap); 0 disables it
    logit_soft_cap: float = 0.0
    latent: LatentAttentionConfig | None = None
    experts: MoeConfig | None = None
    added_token_ids: tuple[int, ...] = field(default=(), compare=False)  # ids from data.add_tokens
    # True for a model without a native architecture. Only `vocab_size`, `hidden_size` and
    # `context_length` are then known.
    is_external: bool = False

    @property
    def layer_count(self) -> int:
        return len(self.sliding_windows)

    @property
    def v_dim(self) -> int:
        return self.latent.v_dim if self.latent else self.head_dim

    def get_layer_experts(self, layer_index: int) -> MoeConfig | None:
        if self.experts and layer_index in self.experts.layer_indices:
            return self.experts
        return None

    def count_dense_weights(self, layer_index: int) -> int:
        """Return the number of matrix elements in a layer that are applied to every token."""
        if experts := self.get_layer_experts(layer_index):
            mlp_rows = (
                3 * experts.shared_intermediate_size + experts.expert_count
            )  # with the router
        else:
            mlp_rows = (3 if self.has_gated_mlp else 2) * self.intermediate_size
        return self._count_attention_weights() + self.hidden_size * mlp_rows

    def _count_attention_weights(self) -> int:
        query_size = self.head_count * self.head_dim
        output_weights = self.head_count * self.v_dim * self.hidden_size
        latent = self.latent
        if latent is None:
            qkv_size = query_size + 2 * self.kv_head_count * self.head_dim
            return self.hidden_size * qkv_size + output_weights
        if latent.q_rank:
            query_weights = (self.hidden_size + query_size) * latent.q_rank
        else:
            query_weights = self.hidden_size * query_size
        kv_down_weights = self.hidden_size * (latent.kv_rank + latent.rotary_dim)
        kv_up_size = self.head_count * (self.head_dim - latent.rotary_dim + latent.v_dim)
        return query_weights + kv_down_weights + latent.kv_rank * kv_up_size + output_weights

    def count_expert_weights(self, layer_index: int, active_only: bool = False) -> int:
        """Return the number of elements in a layer's routed experts, or in those of one token."""
        experts = self.get_layer_experts(layer_index)
        if experts is None:
            return 0
        expert_count = experts.top_k if active_only else experts.expert_count
        return 3 * self.hidden_size * experts.intermediate_size * expert_count

    @property
    def parameter_count(self) -> int:
        """The number of parameters without norms and biases, which are less than 0.1%."""
        embedding_rows = self.vocab_size if self.has_tied_embeddings else 2 * self.vocab_size
        if self.rope is None:
            embedding_rows += self.context_length
        layer_weights = sum(
            self.count_dense_weights(index) + self.count_expert_weights(index)
            for index in range(self.layer_count)
        )
        return embedding_rows * self.hidden_size + layer_weights
