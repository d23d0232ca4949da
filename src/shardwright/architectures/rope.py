"""Parsing the rotary position embedding (RoPE) keys of a `config.json`."""

import math
from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, PositiveFloat

from shardwright.architectures.model_config import RopeConfig

DEFAULT_ROPE_THETA = 10000.0


class _RopeKeys(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False, extra="ignore")

    rope_type: Literal["default", "linear", "dynamic", "llama3", "yarn"]
    type: str | None = None
    rope_theta: Annotated[float, Field(gt=1)]
    partial_rotary_factor: Annotated[float, Field(ge=1, le=1)] | None = None
    factor: PositiveFloat | None = None
    original_max_position_embeddings: Annotated[int, Field(gt=0)] | None = None
    low_freq_factor: PositiveFloat = 1.0
    high_freq_factor: PositiveFloat = 4.0
    beta_slow: PositiveFloat | None = None
    beta_fast: PositiveFloat | None = None
    truncate: bool = True
    attention_factor: PositiveFloat | None = None
    mscale: float | None = None
    mscale_all_dim: float | None = None
    mrope_section: None = None  # multi-axis positions, of a multimodal model, are not supported


def compute_yarn_scale(factor: float, mscale: float) -> float:
    return 1 + 0.1 * mscale * math.log(max(factor, 1))


def collect_rope_keys(
    config: Mapping[str, Any], default_theta: float = DEFAULT_ROPE_THETA
) -> dict[str, Any]:
    """Return the rotary keys of `config`, which is in the format of `transformers` 4 or 5."""
    keys = dict(config.get("rope_scaling") or config.get("rope_parameters") or {})
    keys.setdefault("rope_type", keys.get("type", "default"))
    keys.setdefault("rope_theta", config.get("rope_theta", default_theta))
    return keys


def find_ignored_rope_keys(config: Mapping[str, Any]) -> list[str]:
    """Return the rotary keys that `transformers` does not read either, such as `attn_factor`."""
    return sorted(collect_rope_keys(config).keys() - _RopeKeys.model_fields.keys())


def parse_rope_config(
    config: Mapping[str, Any], context_length: int, default_theta: float
) -> RopeConfig:
    """Raises ValueError if the rotary keys of `config` are invalid or not supported."""
    top_level_keys = {"partial_rotary_factor": config.get("partial_rotary_factor")}
    keys = _RopeKeys.model_validate(top_level_keys | collect_rope_keys(config, default_theta))
    if keys.rope_type == "default":
        return RopeConfig(keys.rope_theta)
    original_context_length = int(
        config.get("original_max_position_embeddings")
        or keys.original_max_position_embeddings
        or context_length
    )
    if keys.rope_type == "yarn":
        return _build_yarn_config(keys, context_length, original_context_length)
    if keys.factor is None:
        raise ValueError(f"rope_type = {keys.rope_type!r} needs a factor")
    if keys.rope_type == "llama3":
        if keys.high_freq_factor < keys.low_freq_factor:
            raise ValueError("high_freq_factor must not be below low_freq_factor")
        return RopeConfig(
            theta=keys.rope_theta,
            kind="llama3",
            factor=keys.factor,
            original_context_length=original_context_length,
            min_rotations=keys.low_freq_factor,
            max_rotations=keys.high_freq_factor,
        )
    return RopeConfig(keys.rope_theta, keys.rope_type, keys.factor)


def _build_yarn_config(
    keys: _RopeKeys, context_length: int, original_context_length: int
) -> RopeConfig:
    factor = keys.factor or context_length / original_context_length
    if keys.mscale and keys.mscale_all_dim:
        all_dim_scale = compute_yarn_scale(factor, keys.mscale_all_dim)
        default_attention_factor = compute_yarn_scale(factor, keys.mscale) / all_dim_scale
    else:
        default_attention_factor = compute_yarn_scale(factor, 1)
    return RopeConfig(
        theta=keys.rope_theta,
        kind="yarn",
        factor=factor,
        original_context_length=original_context_length,
        min_rotations=keys.beta_slow or 1,
        max_rotations=keys.beta_fast or 32,
        truncate=keys.truncate,
        attention_factor=keys.attention_factor or default_attention_factor,
    )
