"""The config files of an export: those of the source model, updated to describe the export."""

import json
from collections.abc import Collection
from typing import Any

from shardwright import files
from shardwright.architectures.fallback import FILE_REFERENCE_KEYS
from shardwright.architectures.registry import ARCHITECTURES
from shardwright.architectures.rope import DEFAULT_ROPE_THETA, collect_rope_keys
from shardwright.architectures.weight_names import PREDICTION_LAYER_KEYS, is_prediction_layer


def build_export_config(
    source_config: dict[str, Any], dtype: str, tensor_names: Collection[str]
) -> dict[str, Any]:
    """Return `source_config`, plus the keys that `transformers` 4 and vLLM require."""
    config = {"torch_dtype": dtype} | _update_config_keys(source_config, dtype, tensor_names)
    architecture = ARCHITECTURES.get(config["model_type"])
    if architecture is None:
        return config | {"dtype": dtype}
    class_names = config.get("architectures") or []
    if not any(name.endswith(("ForCausalLM", "LMHeadModel")) for name in class_names):
        config["architectures"] = [architecture.class_name]
    if config.get("rope_parameters") and not config.get("rope_scaling"):
        default_theta = architecture.defaults.get("rope_theta", DEFAULT_ROPE_THETA)
        rope_keys = collect_rope_keys(config, default_theta)
        config["rope_theta"] = rope_keys.pop("rope_theta")
        config["rope_scaling"] = None if rope_keys["rope_type"] == "default" else rope_keys
    return config


def _update_config_keys(
    config: dict[str, Any], dtype: str, tensor_names: Collection[str]
) -> dict[str, Any]:
    """Return `config` with `dtype`, and without references to files or layers not exported."""
    layer_count = config.get("num_hidden_layers")
    updated_config = {}
    for key, value in config.items():
        if key in FILE_REFERENCE_KEYS:
            continue
        if key in ("dtype", "torch_dtype"):
            value = dtype
        elif key.endswith("_config") and isinstance(value, dict):
            value = _update_config_keys(value, dtype, tensor_names)
        elif key in PREDICTION_LAYER_KEYS and value:
            has_layer = any(is_prediction_layer(name, layer_count) for name in tensor_names)
            value = value if has_layer else 0
        updated_config[key] = value
    return updated_config


def remove_code_references(file_name: str, content: bytes) -> bytes:
    """Return a tokenizer or processor file without `auto_map`, because no code is exported."""
    if not file_name.endswith("_config.json") or b'"auto_map"' not in content:
        return content
    config = json.loads(content)
    config.pop("auto_map", None)
    return files.serialize_json(config)
