"""Converting a checkpoint of a `transformers` model to the tensors that `transformers` saves."""

import logging
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from shardwright.architectures.fallback import parse_transformers_config
from shardwright.checkpoint.export_values import cast_buffer, check_finite
from shardwright.checkpoint.full_model import build_empty_model, read_weights
from shardwright.checkpoint.manifest import Manifest
from shardwright.model.module_spec import get_saved_tensors

log = logging.getLogger(__name__)


def read_export_tensors(
    config: dict[str, Any],
    checkpoint: Path,
    manifest: Manifest,
    dtype: torch.dtype,
    has_unused_tensors: bool,
) -> tuple[dict[str, Tensor], str]:
    """Return the trained tensors by stored name, and the name of the class that loads them."""
    from transformers import AutoModelForImageTextToText
    from transformers.core_model_loading import revert_weight_conversion

    model = build_empty_model(config)
    tensors = _read_in_dtype(model, checkpoint, manifest, dtype)
    state = model.state_dict()  # checkpoints store no scalars, so take the shapes from here
    tied_names = model.get_expanded_tied_weights_keys(all_submodels=True)
    tensors = {
        tied_names.get(name, name): tensor.view(state[name].shape)
        for name, tensor in tensors.items()
    }

    outer_config = parse_transformers_config(config)
    if type(model.config) is not type(outer_config):  # `model` is part of a multimodal model
        if has_unused_tensors:
            with torch.device("meta"):
                multimodal_model = AutoModelForImageTextToText.from_config(
                    outer_config, trust_remote_code=False
                )
            tensors = _rename_for_multimodal_model(tensors, model, multimodal_model)
            model = multimodal_model
        else:
            log.warning(
                f"{checkpoint} has only the language model, so the export is a "
                f"{type(model).__name__}."
            )
    return revert_weight_conversion(model, tensors), type(model).__name__


def _read_in_dtype(
    model: Any, checkpoint: Path, manifest: Manifest, dtype: torch.dtype
) -> dict[str, Tensor]:
    """Read the weights. Parameters are cast while they are read, so no fp32 copy is held."""
    templates = get_saved_tensors(model)
    buffers = dict(model.named_buffers())
    export_dtypes = {}
    tensors = {}
    for name, template in templates.items():
        export_dtypes[name] = _choose_dtype(model, name, template, dtype)
        read_dtype = template.dtype if name in buffers else export_dtypes[name]
        tensors[name] = torch.empty(template.shape, dtype=read_dtype)
    read_weights(tensors, checkpoint, manifest)
    for name, tensor in tensors.items():
        if name in buffers:
            tensors[name] = cast_buffer(name, tensor, export_dtypes[name])
        else:
            check_finite(name, tensor)
    return tensors


def _choose_dtype(model: Any, name: str, template: Tensor, dtype: torch.dtype) -> torch.dtype:
    """Return `dtype`, unless `transformers` would load the tensor `name` in another dtype."""
    fp32_modules = list(model._keep_in_fp32_modules_strict or ())
    if dtype == torch.float16:
        fp32_modules += model._keep_in_fp32_modules or ()
    if not template.is_floating_point() or any(module in name for module in fp32_modules):
        return template.dtype
    return dtype


def _rename_for_multimodal_model(
    tensors: dict[str, Tensor], text_model: Any, multimodal_model: Any
) -> dict[str, Tensor]:
    """Return the `tensors` of `text_model` under their names inside `multimodal_model`."""
    decoder = next(
        module for module in multimodal_model.modules() if type(module) is type(text_model.model)
    )
    head_prefix = _find_prefix(multimodal_model, multimodal_model.get_output_embeddings())
    new_prefixes = {
        _find_prefix(text_model, text_model.model): _find_prefix(multimodal_model, decoder),
        _find_prefix(text_model, text_model.get_output_embeddings()): head_prefix,
    }
    renamed = {}
    for name, tensor in tensors.items():
        prefix = next(prefix for prefix in new_prefixes if name.startswith(prefix))
        renamed[new_prefixes[prefix] + name.removeprefix(prefix)] = tensor
    # The outer config decides whether the head is tied to the embedding.
    embedding = decoder.get_input_embeddings()
    if multimodal_model.get_output_embeddings().weight is not embedding.weight:
        embedding_weight = renamed[f"{_find_prefix(multimodal_model, embedding)}weight"]
        renamed.setdefault(f"{head_prefix}weight", embedding_weight)
    return renamed


def _find_prefix(model: nn.Module, module: nn.Module) -> str:
    return next(f"{name}." for name, child in model.named_modules() if child is module)
