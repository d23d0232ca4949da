"""Validating a Hugging Face `config.json`, and converting it to a `ModelConfig`."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, PositiveFloat, ValidationError

from shardwright.architectures.fallback import parse_external_config
from shardwright.architectures.model_config import LatentAttentionConfig, ModelConfig, MoeConfig
from shardwright.architectures.registry import ARCHITECTURES, Architecture
from shardwright.architectures.rope import (
    DEFAULT_ROPE_THETA,
    collect_rope_keys,
    compute_yarn_scale,
    parse_rope_config,
)
from shardwright.errors import InputError

_PositiveSize = Annotated[int, Field(gt=0, le=2**24)]
_Count = Annotated[int, Field(ge=0, le=2**16)]
_ACTIVATIONS = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
}


class _CommonKeys(BaseModel):
    """The keys that every architecture reads."""

    model_config = ConfigDict(allow_inf_nan=False)

    vocab_size: _PositiveSize
    hidden_size: _PositiveSize
    intermediate_size: _PositiveSize | None
    num_hidden_layers: Annotated[int, Field(gt=0, le=1024)]
    num_attention_heads: _PositiveSize
    num_key_value_heads: _PositiveSize | None = None
    head_dim: _PositiveSize | None = None
    max_position_embeddings: Annotated[int, Field(gt=0)] = 2048
    hidden_act: Literal["silu", "swish", "gelu", "gelu_new", "gelu_pytorch_tanh"] = "silu"
    rms_norm_eps: PositiveFloat = 1e-6
    initializer_range: PositiveFloat = 0.02
    tie_word_embeddings: bool = False
    pad_token_id: int | None = None
    rope_theta: float | None = DEFAULT_ROPE_THETA
    rope_scaling: dict[str, Any] | None = None
    rope_parameters: dict[str, Any] | None = None
    router_aux_loss_coef: Annotated[float, Field(ge=0)] = 0.001
    # Options that would change the computation, with the only value that is implemented.
    quantization_config: None = None
    dual_chunk_attention_config: None = None
    per_layer_config: None = None
    transformers_weights: None = None  # names a weight file to read instead of the default one
    is_causal: Literal[True] = True
    use_bidirectional_attention: Literal[False] | None = None
    add_cross_attention: Literal[False] = False


class _ConfigKeys(_CommonKeys):
    """Adds the keys that only some architectures read. The others ignore them."""

    attention_bias: bool = False
    mlp_bias: bool = False
    use_sliding_window: bool = True
    sliding_window: Annotated[int, Field(gt=0)] | None = None
    sliding_period: _Count = 0  # every nth layer has full attention
    max_window_layers: int = 0
    layer_types: list[Literal["full_attention", "sliding_attention"]] | None = None
    query_pre_attn_scalar: PositiveFloat | None = None
    attn_logit_softcapping: PositiveFloat | None = None
    final_logit_softcapping: PositiveFloat | None = None
    scale_attn_weights: Literal[True] = True
    scale_attn_by_inverse_layer_idx: Literal[False] = False

    q_lora_rank: _PositiveSize | None = None
    kv_lora_rank: _PositiveSize = 0
    qk_rope_head_dim: _Count = 0
    qk_nope_head_dim: _Count = 0
    v_head_dim: _Count = 0
    rope_interleave: bool = False

    num_experts: _Count = 0
    num_experts_per_tok: _PositiveSize = 1
    moe_intermediate_size: _PositiveSize | None = None
    n_shared_experts: _Count = 0
    first_k_dense_replace: _Count = 0
    decoder_sparse_step: _PositiveSize = 1
    mlp_only_layers: list[int] | None = None
    norm_topk_prob: bool = True
    routed_scaling_factor: PositiveFloat = 1.0
    scoring_func: Literal["sigmoid"] | None = None  # only validated; DeepSeek uses no other
    n_group: _PositiveSize = 1
    topk_group: _PositiveSize = 1
    moe_layer_freq: Literal[1] = 1
    router_jitter_noise: Annotated[float, Field(ge=0, le=0)] = 0


def parse_model_config(config: Mapping[str, Any], location: str) -> ModelConfig:
    """Parse the content of a `config.json`. Raises InputError, naming `location` and the key."""
    architecture = ARCHITECTURES.get(str(config.get("model_type")))
    if architecture is None:
        return parse_external_config(config, location)
    try:
        return _build_model_config(config, architecture)
    except ValidationError as error:
        raise InputError(f"{location}: {_describe_invalid_key(error, architecture)}") from None
    except ValueError as error:
        raise InputError(f"{location}: {error}") from None


def _describe_invalid_key(error: ValidationError, architecture: Architecture) -> str:
    details = error.errors()[0]
    key = str(details["loc"][0])
    key = next((alias for alias, name in architecture.key_aliases.items() if name == key), key)
    if details["type"] == "missing":
        return f"{key} is missing"
    reason = details["msg"].replace("Input should", "it should")
    return f"{key} = {details['input']!r:.60} is not supported ({reason})"


def _normalize_keys(config: Mapping[str, Any], architecture: Architecture) -> dict[str, Any]:
    """Return the keys that `architecture` reads, with aliases replaced by canonical names."""
    values: dict[str, Any] = {}
    original_keys: dict[str, str] = {}
    for key, value in config.items():
        if key in architecture.ignored_keys or (key in architecture.key_aliases and value is None):
            continue
        name = architecture.key_aliases.get(key, key)
        if name in values and values[name] != value:
            raise ValueError(f"{original_keys[name]} and {key} name the same setting, and differ")
        values[name] = value
        original_keys[name] = key
    return {
        name: value
        for name, value in values.items()
        if name in _CommonKeys.model_fields or name in architecture.defaults
    }


def _build_model_config(config: Mapping[str, Any], architecture: Architecture) -> ModelConfig:
    values = {**architecture.defaults, **_normalize_keys(config, architecture)}
    keys = _ConfigKeys.model_validate(values)
    latent = _build_latent_config(keys)
    head_count = keys.num_attention_heads
    kv_head_count = head_count if latent else (keys.num_key_value_heads or head_count)
    latent_head_dim = keys.qk_nope_head_dim + keys.qk_rope_head_dim
    head_dim = latent_head_dim or keys.head_dim or keys.hidden_size // head_count
    default_theta = keys.rope_theta or DEFAULT_ROPE_THETA
    rope = parse_rope_config(config, keys.max_position_embeddings, default_theta)
    attention_scale = (keys.query_pre_attn_scalar or head_dim or 1) ** -0.5
    if latent:
        mscale_all_dim = collect_rope_keys(config).get("mscale_all_dim") or 0
        attention_scale *= compute_yarn_scale(rope.factor, mscale_all_dim) ** 2

    if head_count % kv_head_count:
        raise ValueError(
            f"num_key_value_heads = {kv_head_count} does not divide num_attention_heads"
        )
    uses_rope = "rope" not in architecture.fixed_fields
    rotary_dim = keys.qk_rope_head_dim or head_dim
    if not head_dim or (uses_rope and rotary_dim % 2):
        raise ValueError(f"head_dim = {head_dim} is not supported (rotary needs an even size)")
    pad_token_id = keys.pad_token_id
    if pad_token_id is not None:
        if abs(pad_token_id) >= keys.vocab_size:
            raise ValueError(
                f"pad_token_id = {pad_token_id} is out of range for vocab_size = {keys.vocab_size}"
            )
        pad_token_id %= keys.vocab_size

    fields: dict[str, Any] = {
        "architecture": config["model_type"],
        "vocab_size": keys.vocab_size,
        "hidden_size": keys.hidden_size,
        "intermediate_size": keys.intermediate_size or 4 * keys.hidden_size,
        "head_count": head_count,
        "kv_head_count": kv_head_count,
        "head_dim": head_dim,
        "sliding_windows": _compute_sliding_windows(keys),
        "context_length": keys.max_position_embeddings,
        "rope": rope,
        "attention_scale": attention_scale,
        "norm_eps": keys.rms_norm_eps,
        "has_tied_embeddings": keys.tie_word_embeddings,
        "pad_token_id": pad_token_id,
        "init_std": keys.initializer_range,
        "activation": _ACTIVATIONS[keys.hidden_act],
        "qkv_bias": keys.attention_bias,
        "out_bias": keys.attention_bias,
        "mlp_bias": keys.mlp_bias,
        "attention_soft_cap": keys.attn_logit_softcapping or 0.0,
        "logit_soft_cap": keys.final_logit_softcapping or 0.0,
        "latent": latent,
        "experts": _build_moe_config(keys),
    }
    fields.update(architecture.fixed_fields)
    return ModelConfig(**fields)


def _compute_sliding_windows(keys: _ConfigKeys) -> tuple[int, ...]:
    window = (keys.sliding_window or 0) if keys.use_sliding_window else 0
    if keys.layer_types is None:
        period = keys.sliding_period or keys.num_hidden_layers + 1
        sliding_flags = [
            index >= keys.max_window_layers and (index + 1) % period > 0
            for index in range(keys.num_hidden_layers)
        ]
    elif len(keys.layer_types) == keys.num_hidden_layers:
        sliding_flags = [layer_type == "sliding_attention" for layer_type in keys.layer_types]
    else:
        raise ValueError("layer_types needs one entry for each of num_hidden_layers")
    return tuple(window if is_sliding else 0 for is_sliding in sliding_flags)


def _build_latent_config(keys: _ConfigKeys) -> LatentAttentionConfig | None:
    if not keys.kv_lora_rank:
        return None
    return LatentAttentionConfig(
        q_rank=keys.q_lora_rank or 0,
        kv_rank=keys.kv_lora_rank,
        rotary_dim=keys.qk_rope_head_dim,
        v_dim=keys.v_head_dim,
        is_interleaved=keys.rope_interleave,
    )


def _build_moe_config(keys: _ConfigKeys) -> MoeConfig | None:
    layer_indices = tuple(
        index
        for index in range(keys.first_k_dense_replace, keys.num_hidden_layers)
        if (index + 1) % keys.decoder_sparse_step == 0 and index not in (keys.mlp_only_layers or ())
    )
    if not (keys.num_experts and layer_indices):
        return None
    experts_per_group, remainder = divmod(keys.num_experts, keys.n_group)
    # A group's score is the sum of its two highest, so it needs at least two experts.
    are_groups_too_small = keys.n_group > 1 and experts_per_group == 1
    if remainder or are_groups_too_small or keys.topk_group > keys.n_group:
        raise ValueError(
            f"n_group = {keys.n_group} is not compatible with topk_group = {keys.topk_group} and "
            f"{keys.num_experts} experts"
        )
    selectable_count = experts_per_group * keys.topk_group
    if keys.num_experts_per_tok > selectable_count:
        raise ValueError(
            f"num_experts_per_tok = {keys.num_experts_per_tok} exceeds the {selectable_count} "
            "experts that a token can select from"
        )
    intermediate_size = keys.moe_intermediate_size or keys.intermediate_size or 4 * keys.hidden_size
    return MoeConfig(
        layer_indices=layer_indices,
        expert_count=keys.num_experts,
        top_k=keys.num_experts_per_tok,
        intermediate_size=intermediate_size,
        shared_intermediate_size=keys.n_shared_experts * intermediate_size,
        normalize_weights=keys.norm_topk_prob,
        scaling_factor=keys.routed_scaling_factor,
        uses_sigmoid="scoring_func" in keys.model_fields_set,
        group_count=keys.n_group,
        top_k_groups=keys.topk_group,
        # `transformers` counts each selection of an expert as 1, and we count it as 1 / top_k.
        balance_weight=keys.router_aux_loss_coef * keys.num_experts_per_tok,
    )
