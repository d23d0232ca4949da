"""The native architectures, by `model_type`."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Architecture:
    """How an architecture's config keys and weight names differ from Llama's."""

    class_name: str  # of the causal language model in `transformers`
    # The optional config keys that it reads, and its default values, as in `transformers`.
    defaults: Mapping[str, Any] = field(default_factory=dict)
    # The fields of `ModelConfig` that do not depend on the config.
    fixed_fields: Mapping[str, Any] = field(default_factory=dict)
    # Maps its names of config keys to the canonical names.
    key_aliases: Mapping[str, str] = field(default_factory=dict)
    # Keys that other architectures read, and that `transformers` ignores for this one.
    ignored_keys: tuple[str, ...] = ()
    # Maps components of our parameter names to those in its weight files.
    module_names: Mapping[str, str] = field(default_factory=dict)
    weight_prefix: str = "model."
    is_fused_and_transposed: bool = False  # matrices are [in, out], and Q, K and V are fused


_MISTRAL_DEFAULTS = {"max_position_embeddings": 131072, "num_key_value_heads": 8}
_QWEN_DEFAULTS = {
    "max_position_embeddings": 32768,
    "use_sliding_window": False,
    "sliding_window": 4096,
}
_DENSE_QWEN_DEFAULTS = {
    **_QWEN_DEFAULTS,
    "num_key_value_heads": 32,
    "max_window_layers": 28,
    "layer_types": None,
}
_OUTPUT_NORM_NAMES = {
    "attn_out_norm": "post_attention_layernorm",
    "mlp_out_norm": "post_feedforward_layernorm",
}

ARCHITECTURES = {
    "llama": Architecture("LlamaForCausalLM", {"attention_bias": False, "mlp_bias": False}),
    # With `layer_types`, `transformers` loads it as Ministral, which has windows by layer.
    "mistral": Architecture(
        "MistralForCausalLM", {**_MISTRAL_DEFAULTS, "sliding_window": 4096, "layer_types": None}
    ),
    "qwen2": Architecture("Qwen2ForCausalLM", _DENSE_QWEN_DEFAULTS, {"qkv_bias": True}),
    "qwen3": Architecture(
        "Qwen3ForCausalLM",
        {**_DENSE_QWEN_DEFAULTS, "head_dim": 128, "attention_bias": False},
        {"qk_norm": "head"},
    ),
    "gpt2": Architecture(
        "GPT2LMHeadModel",
        {
            "max_position_embeddings": 1024,
            "hidden_act": "gelu_new",
            "rms_norm_eps": 1e-5,
            "tie_word_embeddings": True,
            "intermediate_size": None,
            "scale_attn_weights": True,
            "scale_attn_by_inverse_layer_idx": False,
        },
        {
            "rope": None,
            "pad_token_id": None,
            "norm": "layer",
            "has_gated_mlp": False,
            "qkv_bias": True,
            "out_bias": True,
            "mlp_bias": True,
        },
        key_aliases={
            "n_embd": "hidden_size",
            "n_inner": "intermediate_size",
            "n_layer": "num_hidden_layers",
            "n_head": "num_attention_heads",
            "n_positions": "max_position_embeddings",
            "activation_function": "hidden_act",
            "layer_norm_epsilon": "rms_norm_eps",
        },
        ignored_keys=(
            "intermediate_size",
            "hidden_act",
            "rms_norm_eps",
            "num_key_value_heads",
            "head_dim",
        ),
        module_names={
            "embed_tokens": "wte",
            "embed_positions": "wpe",
            "layers": "h",
            "norm": "ln_f",
            "attn_norm": "ln_1",
            "mlp_norm": "ln_2",
            "self_attn": "attn",
            "up_proj": "c_fc",
            "q_proj": "c_attn",
            "k_proj": "c_attn",
            "v_proj": "c_attn",
            "o_proj": "c_proj",
            "down_proj": "c_proj",
        },
        weight_prefix="transformer.",
        is_fused_and_transposed=True,
    ),
    "gemma2": Architecture(
        "Gemma2ForCausalLM",
        {
            "max_position_embeddings": 8192,
            "num_key_value_heads": 4,
            "head_dim": 256,
            "hidden_act": "gelu_pytorch_tanh",
            "tie_word_embeddings": True,
            "pad_token_id": 0,
            "attention_bias": False,
            "sliding_window": 4096,
            "sliding_period": 2,
            "layer_types": None,
            "query_pre_attn_scalar": 256,
            "attn_logit_softcapping": 50.0,
            "final_logit_softcapping": 30.0,
        },
        {"norm": "rms+1", "has_output_norms": True, "has_scaled_embedding": True},
        key_aliases={"hidden_activation": "hidden_act"},
        ignored_keys=("hidden_act",),
        module_names={**_OUTPUT_NORM_NAMES, "mlp_norm": "pre_feedforward_layernorm"},
    ),
    "olmo2": Architecture(
        "Olmo2ForCausalLM",
        {"rms_norm_eps": 1e-5, "pad_token_id": 1, "attention_bias": False},
        {"has_input_norms": False, "has_output_norms": True, "qk_norm": "all"},
        module_names=_OUTPUT_NORM_NAMES,
    ),
    "mixtral": Architecture(
        "MixtralForCausalLM",
        {
            **_MISTRAL_DEFAULTS,
            "rope_theta": 1e6,
            "rms_norm_eps": 1e-5,
            "sliding_window": None,
            "num_experts": 8,
            "num_experts_per_tok": 2,
            "router_jitter_noise": 0,
        },
        key_aliases={"num_local_experts": "num_experts"},
        module_names={
            "mlp": "block_sparse_moe",
            "gate_proj": "w1",
            "down_proj": "w2",
            "up_proj": "w3",
        },
    ),
    "qwen3_moe": Architecture(
        "Qwen3MoeForCausalLM",
        {
            **_QWEN_DEFAULTS,
            "num_key_value_heads": 4,
            "attention_bias": False,
            "num_experts": 128,
            "num_experts_per_tok": 8,
            "moe_intermediate_size": 768,
            "norm_topk_prob": False,
            "decoder_sparse_step": 1,
            "mlp_only_layers": None,
        },
        {"qk_norm": "head"},
        key_aliases={"num_local_experts": "num_experts"},
    ),
    "deepseek_v3": Architecture(
        "DeepseekV3ForCausalLM",
        {
            "max_position_embeddings": 4096,
            "attention_bias": False,
            "q_lora_rank": 1536,
            "kv_lora_rank": 512,
            "qk_rope_head_dim": 64,
            "qk_nope_head_dim": 128,
            "v_head_dim": 128,
            "rope_interleave": True,
            "num_experts": 256,
            "num_experts_per_tok": 8,
            "moe_intermediate_size": 2048,
            "n_shared_experts": 1,
            "first_k_dense_replace": 3,
            "moe_layer_freq": 1,
            "norm_topk_prob": True,
            "routed_scaling_factor": 2.5,
            "scoring_func": "sigmoid",
            "n_group": 8,
            "topk_group": 4,
        },
        key_aliases={"n_routed_experts": "num_experts", "num_local_experts": "num_experts"},
    ),
}
