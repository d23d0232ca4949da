"""Discovery of a module's repeated blocks: the units of sharding, recompute and compilation."""

import collections
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

from shardwright.errors import InputError, format_suggestion

_CONTAINER_TYPES = (nn.ModuleList, nn.ModuleDict, nn.Sequential)


def find_blocks(model: nn.Module, class_names: list[str]) -> list[nn.Module]:
    """Return the modules of `class_names`, or if it is empty the outermost repeated modules."""
    known_names = {type(module).__name__ for module in model.modules()}
    if unknown_names := set(class_names) - known_names - {"none"}:
        name = min(unknown_names)
        suggestion = format_suggestion(name, known_names)
        raise InputError(f"model.blocks: the model has no {name}{suggestion}")
    # A parameter that is also used outside a block must be gathered for the whole model.
    model_uses = _count_parameter_uses(model)
    blocks = []
    for candidate in dict.fromkeys(_find_outermost_blocks(model, class_names)):
        uses = _count_parameter_uses(candidate)
        if uses and all(model_uses[parameter] == count for parameter, count in uses.items()):
            blocks.append(candidate)
    return blocks


def _count_parameter_uses(root: nn.Module) -> collections.Counter[nn.Parameter]:
    return collections.Counter(
        parameter for module in root.modules() for parameter in module.parameters(recurse=False)
    )


def find_first_tensor(outputs: Any) -> Tensor | None:
    """Return the first floating-point tensor of a block's `outputs`, or None."""
    if isinstance(outputs, dict):
        outputs = list(outputs.values())
    elif not isinstance(outputs, tuple | list):
        outputs = [outputs]
    return next((x for x in outputs if isinstance(x, Tensor) and x.is_floating_point()), None)


def _find_outermost_blocks(module: nn.Module, class_names: list[str]) -> Iterator[nn.Module]:
    type_counts = collections.Counter(map(type, module.children()))
    for name, child in module.named_children():
        if class_names:
            is_block = type(child).__name__ in class_names
        else:
            is_repeated = isinstance(module, _CONTAINER_TYPES) and type_counts[type(child)] > 1
            has_forward = type(child).forward is not nn.Module.forward
            is_block = is_repeated and has_forward and any(child.children())
        if not is_block:
            if class_names or "expert" not in name:  # each rank calls different experts
                yield from _find_outermost_blocks(child, class_names)
        elif isinstance(module, nn.ModuleDict) and not class_names and not name.isdigit():
            # Named entries, such as a policy and its reference, are separate models.
            yield from list(_find_outermost_blocks(child, class_names)) or [child]
        else:
            yield child
