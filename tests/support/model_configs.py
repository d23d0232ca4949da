"""A small config of each native architecture, as changes to `harness.BASE_CONFIG`."""

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16}
DEEPSEEK = {
    "model_type": "deepseek_v3",
    "num_key_value_heads": 4,
    "q_lora_rank": 12,
    "kv_lora_rank": 16,
    "qk_rope_head_dim": 4,
    "qk_nope_head_dim": 8,
    "v_head_dim": 6,
    "n_routed_experts": 8,
    "num_experts_per_tok": 3,
    "n_group": 4,
    "topk_group": 2,
    "moe_intermediate_size": 16,
    "first_k_dense_replace": 1,
    "rope_scaling": {**YARN, "mscale": 1.0, "mscale_all_dim": 0.7},
}
ARCHITECTURES = {
    "llama": {"attention_bias": True, "mlp_bias": True, "num_key_value_heads": 1},
    "mistral": {"model_type": "mistral", "sliding_window": 5},
    "qwen2": {"model_type": "qwen2", "num_attention_heads": 8, "num_key_value_heads": 4},
    # SmolLM2's head counts, which are not divisible by 2.
    "qwen3": {
        "model_type": "qwen3",
        "num_attention_heads": 9,
        "num_key_value_heads": 3,
        "head_dim": 8,
    },
    "gpt2": {
        "model_type": "gpt2",
        "intermediate_size": None,
        "num_key_value_heads": None,
        "bos_token_id": 0,
        "eos_token_id": 0,
    },
    "gemma2": {
        "model_type": "gemma2",
        "head_dim": 12,
        "hidden_act": "gelu",  # published configs have it, and it is not read
        "sliding_window": 6,
        "query_pre_attn_scalar": 5,
        "attn_logit_softcapping": 1.5,
        "final_logit_softcapping": 2.0,
    },
    "olmo2": {"model_type": "olmo2", "eos_token_id": 0},
    "mixtral": {"model_type": "mixtral", "num_local_experts": 4, "router_aux_loss_coef": 0.1},
    "qwen3_moe": {
        "model_type": "qwen3_moe",
        "num_experts": 4,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 16,
        "mlp_only_layers": [2],
        "router_aux_loss_coef": 0.1,
    },
    "deepseek_v3": DEEPSEEK,
}
MOE_ARCHITECTURES = ("mixtral", "qwen3_moe", "deepseek_v3")
