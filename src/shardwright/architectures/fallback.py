"""The config of a model without a native architecture, with the sizes that the job needs."""

import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from shardwright.architectures.model_config import ModelConfig
from shardwright.architectures.registry import ARCHITECTURES
from shardwright.architectures.source import CONFIG_FILE
from shardwright.errors import InputError
from shardwright.files import serialize_json

# Keys that name code or other files of the model's directory.
FILE_REFERENCE_KEYS = (
    "auto_map",
    "configuration_files",
    "custom_pipelines",
    "transformers_weights",
)
_UNLIMITED_CONTEXT = 2**24


def build_external_config(
    name: str, vocab_size: int = 1, hidden_size: int = 0, context_length: int = _UNLIMITED_CONTEXT
) -> ModelConfig:
    """Return a config with `is_external` set, and placeholders in the other fields."""
    return ModelConfig(
        architecture=name,
        vocab_size=vocab_size,
        hidden_size=hidden_size,
        intermediate_size=1,
        head_count=1,
        kv_head_count=1,
        head_dim=hidden_size,
        sliding_windows=(0,),
        context_length=context_length,
        rope=None,
        attention_scale=0,
        norm_eps=0,
        has_tied_embeddings=False,
        pad_token_id=None,
        init_std=0,
        is_external=True,
    )


def _remove_unsafe_keys(config: Mapping[str, Any]) -> dict[str, Any]:
    """Return `config` without the keys that can name kernels to download, code or a pickle."""
    return {
        key: _remove_unsafe_keys(value) if isinstance(value, dict) else value
        for key, value in config.items()
        if "_implementation" not in key and key not in FILE_REFERENCE_KEYS
    }


def parse_transformers_config(config: Mapping[str, Any]) -> Any:
    """Return the `transformers` config object for the content of a `config.json`."""
    import transformers

    # Only the file reader decodes values such as `{"__float__": "Infinity"}`.
    with tempfile.TemporaryDirectory() as directory:
        Path(directory, CONFIG_FILE).write_bytes(serialize_json(_remove_unsafe_keys(config)))
        return transformers.AutoConfig.from_pretrained(directory, trust_remote_code=False)


def parse_external_config(config: Mapping[str, Any], location: str) -> ModelConfig:
    """Raises InputError, naming `location`, unless `config` is of a causal language model."""
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

    model_type = str(config.get("model_type"))
    if model_type not in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES or config.get("is_encoder_decoder"):
        raise InputError(
            f"{location}: model_type = {config.get('model_type')!r} is not supported: it is "
            f"neither a native architecture ({', '.join(ARCHITECTURES)}) nor a causal language "
            "model of transformers"
        )
    for key in ("quantization_config", "transformers_weights"):
        if config.get(key):
            raise InputError(f"{location}: {key} is not supported")
    try:
        text_config = parse_transformers_config(config).get_text_config()
        context_length = getattr(text_config, "max_position_embeddings", 0) or 0
        if context_length <= 1:
            context_length = _UNLIMITED_CONTEXT
        return build_external_config(
            model_type, text_config.vocab_size, text_config.hidden_size, context_length
        )
    except Exception as error:  # each config class raises its own exception types
        raise InputError(f"{location}: {error}") from None
