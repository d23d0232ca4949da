"""Unsharded models: loading a checkpoint into any module, and building a `transformers` model."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn

from shardwright.architectures.fallback import parse_transformers_config
from shardwright.architectures.ignored_keys import is_dropout_rate
from shardwright.architectures.weight_names import (
    PREDICTION_LAYER_KEYS,
    is_cached_buffer,
    is_prediction_layer,
)
from shardwright.checkpoint import tensor_io
from shardwright.checkpoint.headers import StoredTensor, read_headers
from shardwright.checkpoint.manifest import WEIGHTS_SLOT, Manifest
from shardwright.errors import InputError
from shardwright.model.module_spec import get_saved_tensors


def check_shapes(shapes: dict[str, tuple[int, ...]], manifest: Manifest, checkpoint: Path) -> None:
    """Raise InputError unless `shapes` has exactly the names and shapes in `manifest`."""
    for name in {**manifest.shapes, **shapes}:
        model_shape = list(shapes[name]) if name in shapes else "missing"
        saved_shape = list(manifest.shapes[name]) if name in manifest.shapes else "missing"
        if model_shape != saved_shape:
            raise InputError(
                f"{checkpoint} is a checkpoint of another model: {name} is {model_shape}, and was "
                f"{saved_shape}"
            )


def load_into_module(model: nn.Module, checkpoint: Path, manifest: Manifest) -> None:
    read_weights(get_saved_tensors(model), checkpoint, manifest)


def read_weights(tensors: dict[str, torch.Tensor], checkpoint: Path, manifest: Manifest) -> None:
    """Fill `tensors`, which must have the names and shapes of the checkpoint's weights."""
    shapes = {name: tuple(tensor.shape) for name, tensor in tensors.items()}
    check_shapes(shapes, manifest, checkpoint)
    slices = [
        tensor_io.TensorSlice(f"{WEIGHTS_SLOT}/{name}", tensor, (0,) * tensor.ndim)
        for name, tensor in tensors.items()
    ]
    tensor_io.read_slices([checkpoint / name for name in manifest.shard_files], slices, checkpoint)


def build_transformers_model(
    config: dict[str, Any], weight_files: Sequence[Path] = (), dropout: float = 0
) -> Any:
    """Build the causal language model in fp32, and load `weight_files` if there are any.

    No code and no pickle is loaded from the model's directory, and no hub kernel is applied.
    """
    import transformers

    transformers.logging.disable_progress_bar()
    parsed_config = parse_transformers_config(config)
    for sub_config in _walk_configs(parsed_config):
        _set_dropout_rates(sub_config, dropout)
    options = {"dtype": torch.float32, "trust_remote_code": False}
    if not weight_files:
        return transformers.AutoModelForCausalLM.from_config(parsed_config, **options)

    directory = weight_files[0].parent
    empty_model = build_empty_model(config)
    find_unused_tensors(empty_model, weight_files)  # raises for tensors that must not be ignored
    model, loading_info = transformers.AutoModelForCausalLM.from_pretrained(
        directory,
        config=parsed_config,
        use_safetensors=True,
        use_kernels=False,
        output_loading_info=True,
        **options,
    )
    if loading_info["missing_keys"]:
        raise InputError(f"{directory}: {min(loading_info['missing_keys'])} is missing")
    untied_names = get_saved_tensors(model).keys() - get_saved_tensors(empty_model).keys()
    if untied_names:
        raise InputError(
            f"{directory}: tie_word_embeddings is true, but {min(untied_names)} differs from the "
            "embedding"
        )
    return model


def _set_dropout_rates(config: Any, dropout: float) -> None:
    # `setattr` would reject a float where a config class declares the rate as an int.
    attributes = vars(config)
    for name in [key for key, value in attributes.items() if is_dropout_rate(key, value)]:
        drops_layers = "layer" in name or "path" in name  # all ranks must run the same blocks
        attributes[name] = 0.0 if drops_layers else float(dropout)


def _walk_configs(config: Any) -> Iterator[Any]:
    yield config
    for name in config.sub_configs:
        if (child := getattr(config, name, None)) is not None:
            yield from _walk_configs(child)


def build_empty_model(config: dict[str, Any]) -> Any:
    """Build the causal language model on the meta device."""
    with torch.device("meta"):
        return build_transformers_model(config)


def find_unused_tensors(model: Any, paths: Sequence[Path]) -> dict[str, StoredTensor]:
    """Return the tensors of `paths` that `transformers` does not load into `model`.

    They belong to other components of the source, such as a vision tower. Raises InputError if the
    files have quantized weights, or a tensor that the config lacks for one of `model`'s layers.
    """
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

    state = model.state_dict()
    conversions = get_model_conversion_mapping(model)
    renamings = [entry for entry in conversions if isinstance(entry, WeightRenaming)]
    converters = [entry for entry in conversions if isinstance(entry, WeightConverter)]
    modules = dict(model.named_modules())
    unused_tensors = {}
    for name, stored in read_headers(paths).items():
        target, _ = rename_source_key(name, renamings, converters, model.base_model_prefix, state)
        if target not in state and name in state:
            target = name
        if target in state:
            is_quantized = state[target].is_floating_point() and not stored.dtype.is_floating_point
            if is_quantized and not is_cached_buffer(name):
                raise InputError(f"{stored.path}: {name} is {stored.dtype}, a quantized type")
        elif not is_cached_buffer(name) and _extends_layer(target, modules, model):
            raise InputError(f"{stored.path}: config.json does not define the tensor {name}")
        else:
            unused_tensors[name] = stored
    return unused_tensors


def _extends_layer(name: str, modules: dict[str, nn.Module], model: Any) -> bool:
    """Return whether the unused tensor `name` is inside a module with weights, or a `ModuleList`.

    Examples are a quantization scale, and a layer beyond the config's layer count.
    """
    config = model.config.get_text_config()
    declares_prediction = any(getattr(config, key, 0) for key in PREDICTION_LAYER_KEYS)
    if is_prediction_layer(name, config.num_hidden_layers if declares_prediction else None):
        return False
    prefix = f"{model.base_model_prefix}."
    for path in (name, name.removeprefix(prefix), prefix + name):
        while path and path not in modules:
            path = path.rpartition(".")[0]
        if path and path != model.base_model_prefix:
            has_weights = bool(list(modules[path].parameters(recurse=False)))
            return has_weights or isinstance(modules[path], nn.ModuleList)
    return False
