"""Llama configs of several sizes, for training from random weights."""

from typing import Any


def _build_llama_config(
    layer_count: int,
    hidden_size: int,
    intermediate_size: int,
    head_count: int,
    kv_head_count: int,
    vocab_size: int,
    context_length: int,
) -> dict[str, Any]:
    return {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "num_hidden_layers": layer_count,
        "hidden_size": hidden_size,
        "intermediate_size": intermediate_size,
        "num_attention_heads": head_count,
        "num_key_value_heads": kv_head_count,
        "vocab_size": vocab_size,
        "max_position_embeddings": context_length,
        "tie_word_embeddings": hidden_size < 4096,
        "rms_norm_eps": 1e-5,
        "rope_theta": 500000.0 if context_length > 2048 else 10000.0,
    }


PRESETS = {
    "tiny": _build_llama_config(4, 128, 384, 4, 2, 320, 256),
    "30m": _build_llama_config(8, 384, 1024, 6, 2, 49152, 2048),
    "135m": _build_llama_config(30, 576, 1536, 9, 3, 49152, 8192),
    "360m": _build_llama_config(32, 960, 2560, 15, 5, 49152, 8192),
    "1b": _build_llama_config(16, 2048, 8192, 32, 8, 128256, 8192),
    "3b": _build_llama_config(28, 3072, 8192, 24, 8, 128256, 8192),
    "8b": _build_llama_config(32, 4096, 14336, 32, 8, 128256, 8192),
}
