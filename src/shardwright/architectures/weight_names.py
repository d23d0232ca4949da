"""Mapping the native decoder's parameters to the tensors of Hugging Face weight files."""

import re
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from shardwright.architectures.model_config import ModelConfig
from shardwright.architectures.registry import ARCHITECTURES

ROUTER_BIAS = "router.bias"
ADDED_ROWS_SUFFIX = ".added"  # the trainable rows of added tokens, next to a frozen embedding
FUSED_GATE_UP = "experts.gate_up_proj"
# The config keys that count multi-token prediction layers.
PREDICTION_LAYER_KEYS = (
    "num_nextn_predict_layers",
    "num_mtp_layers",
    "num_mtp_modules",
    "mtp_num_hidden_layers",
)
_CACHED_BUFFER_PATTERN = re.compile(
    r"\.(inv_freq|position_ids|masked_bias|causal_mask|attn\.bias|attention\.bias)$"
)
_LLAMA_MODULE_NAMES = {
    "attn_norm": "input_layernorm",
    "mlp_norm": "post_attention_layernorm",
    "router": "gate",
}


class WeightMapping(NamedTuple):
    """Maps `row_count` rows of a parameter, from `start_row`, to rows of a stored tensor."""

    parameter_name: str
    start_row: int
    row_count: int
    stored_name: str
    stored_start_row: int = 0
    is_transposed: bool = False  # if true, the rows are columns of the stored tensor
    expert_index: int | None = None  # the index on the first axis of a 3-D stored tensor


def map_parameters(
    config: ModelConfig,
    parameter_shapes: Mapping[str, tuple[int, ...]],
    has_fused_experts: bool = False,
) -> Iterator[WeightMapping]:
    """Yield mappings that cover all rows of `parameter_shapes`.

    With `has_fused_experts`, the files have two tensors per layer, and not three per expert.
    """
    architecture = ARCHITECTURES[config.architecture]
    module_names = {**_LLAMA_MODULE_NAMES, **architecture.module_names}
    for name, shape in parameter_shapes.items():
        parts = name.replace(ROUTER_BIAS, "router.e_score_correction_bias").split(".")
        prefix = "" if parts[0] == "lm_head" else architecture.weight_prefix
        stored_name = prefix + ".".join(module_names.get(part, part) for part in parts)
        if config.experts and "experts" in parts:
            expert_count = config.experts.expert_count
            yield from _map_experts(name, shape, stored_name, expert_count, has_fused_experts)
        elif architecture.is_fused_and_transposed and parts[-2].endswith("_proj"):
            stored_start_row = shape[0] * {"k_proj": 1, "v_proj": 2}.get(parts[-2], 0)
            yield WeightMapping(
                name, 0, shape[0], stored_name, stored_start_row, is_transposed=len(shape) == 2
            )
        else:
            yield WeightMapping(name, 0, shape[0], stored_name)


def _map_experts(
    name: str, shape: tuple[int, ...], stored_name: str, expert_count: int, is_fused: bool
) -> Iterator[WeightMapping]:
    """Yield a mapping for each expert of the parameter `name`, which concatenates their rows."""
    row_count = shape[0] // expert_count
    projection = name.split(".")[-2]
    for index in range(expert_count):
        start_row = index * row_count
        if is_fused:
            suffix = "experts.down_proj" if projection == "down_proj" else FUSED_GATE_UP
            fused_name = stored_name.partition("experts.")[0] + suffix
            stored_start_row = row_count if projection == "up_proj" else 0
            yield WeightMapping(
                name, start_row, row_count, fused_name, stored_start_row, expert_index=index
            )
        else:
            expert_name = stored_name.replace(".experts.", f".experts.{index}.")
            yield WeightMapping(name, start_row, row_count, expert_name)


def compute_stored_shapes(
    mappings: Iterable[WeightMapping], parameter_shapes: Mapping[str, tuple[int, ...]]
) -> dict[str, tuple[int, ...]]:
    """Return, by stored name, the smallest shape that contains all of its `mappings`."""
    stored_shapes: dict[str, tuple[int, ...]] = {}
    for mapping in mappings:
        row_shape = parameter_shapes[mapping.parameter_name][1:]
        shape = (mapping.stored_start_row + mapping.row_count, *row_shape)
        if mapping.is_transposed:
            shape = shape[::-1]
        if mapping.expert_index is not None:
            shape = (mapping.expert_index + 1, *shape)
        previous_shape = stored_shapes.get(mapping.stored_name, shape)
        stored_shapes[mapping.stored_name] = tuple(map(max, shape, previous_shape))
    return stored_shapes


def is_cached_buffer(stored_name: str) -> bool:
    """Return whether the tensor is a buffer that `transformers` once saved and now computes."""
    return bool(_CACHED_BUFFER_PATTERN.search(stored_name))


def is_prediction_layer(stored_name: str, layer_count: int | None) -> bool:
    """Return whether the tensor belongs to a multi-token prediction layer.

    Such a layer is named `mtp`, or has an index of at least `layer_count`.
    """
    if re.search(r"(^|\.)mtp", stored_name):
        return True
    match = re.match(r"(model\.|language_model\.)*layers\.(\d+)\.", stored_name)
    return match is not None and layer_count is not None and int(match[2]) >= layer_count


def is_adapter(parameter_name: str) -> bool:
    """Return whether the parameter is a LoRA matrix or added rows. Weight files have neither."""
    return ".lora_" in parameter_name or parameter_name.endswith(ADDED_ROWS_SUFFIX)


def is_exportable(config: ModelConfig, parameter_name: str) -> bool:
    """Return false for a router's bias, except for DeepSeek, whose format can store it."""
    if parameter_name.endswith(ROUTER_BIAS):
        return bool(config.experts and config.experts.uses_sigmoid)
    return True
