"""Partial training: LoRA, frozen parameters, and added tokens in frozen embeddings."""

import re

import torch
from torch import nn

from shardwright.errors import InputError, format_suggestion
from shardwright.layout.matrices import is_lora_target, matches_pattern
from shardwright.model.layers import Embedding, Linear
from shardwright.settings.schema import Settings


def _find_adaptable_layers(model: nn.Module) -> dict[str, Linear]:
    return {
        name: module
        for name, module in model.named_modules()
        if isinstance(module, Linear) and not re.search(r"\.experts\.|\.lora_", name)
    }


def freeze_parameters(model: nn.Module, settings: Settings) -> None:
    for name, parameter in model.named_parameters():
        is_listed = any(matches_pattern(name, pattern) for pattern in settings.model.freeze)
        if settings.lora.rank or is_listed:
            parameter.requires_grad_(False)


def add_adapters(model: nn.Module, settings: Settings, added_token_ids: tuple[int, ...]) -> None:
    """Add LoRA layers and added-token rows to a model on the meta device, and freeze the rest."""
    lora = settings.lora
    freeze_parameters(model, settings)
    for name, layer in _find_adaptable_layers(model).items():
        if lora.rank and is_lora_target(settings, name):
            out_features, in_features = layer.weight.shape
            layer.lora_A = Linear(in_features, lora.rank)
            layer.lora_B = Linear(lora.rank, out_features)
            layer.lora_scale = lora.alpha / lora.rank
    for name in ("embed_tokens", "lm_head"):
        embedding = getattr(model, name, None)
        if (
            added_token_ids
            and isinstance(embedding, Embedding)
            and not embedding.weight.requires_grad
        ):
            embedding.added_ids = added_token_ids
            embedding.added = nn.Parameter(
                torch.empty(len(added_token_ids), embedding.weight.shape[1])
            )


def check_patterns(model: nn.Module, settings: Settings) -> None:
    """Raise InputError if a pattern matches nothing in the whole `model`, or nothing trains."""
    parameters = dict(model.named_parameters())
    _check_matches("model.freeze", settings.model.freeze, list(parameters))
    if settings.lora.rank:
        _check_matches("lora.targets", settings.lora.targets, list(_find_adaptable_layers(model)))
    if not any(parameter.requires_grad for parameter in parameters.values()):
        if settings.model.freeze:
            raise InputError("model.freeze leaves nothing to train")
        raise InputError("the model has nothing to train")


def _check_matches(setting: str, patterns: list[str], names: list[str]) -> None:
    for pattern in patterns:
        if not any(matches_pattern(name, pattern) for name in names):
            components = dict.fromkeys(
                part for name in names for part in name.split(".") if not part.isdigit()
            )
            hint = format_suggestion(pattern, components)
            hint = hint or f"; names are made of {', '.join(components)}"
            raise InputError(f"{setting}: {pattern} matches nothing{hint}")
