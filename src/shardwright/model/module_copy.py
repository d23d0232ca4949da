"""Copying the caller's module with replaced parameters, so that the copy can be sharded."""

import copy
import functools
import gc
import types
from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor, nn

# The attributes in which `nn.Module` holds hooks, and the options of those hooks, by hook id.
HOOK_TABLES = (
    "_forward_pre_hooks",
    "_forward_pre_hooks_with_kwargs",
    "_forward_hooks",
    "_forward_hooks_with_kwargs",
    "_forward_hooks_always_called",
    "_backward_pre_hooks",
    "_backward_hooks",
)
# Every table that `nn.Module` itself creates, such as `_parameters`.
MODULE_TABLES = frozenset(
    name for name, value in vars(nn.Module()).items() if isinstance(value, dict | set)
)


def copy_module(model: nn.Module, convert: Callable[[Tensor], Tensor]) -> nn.Module:
    """Return `model` with the same structure and tied weights, and converted parameters.

    The copy shares with `model` the objects that its hooks write to, and every attribute that
    refers to none of its modules, parameters or buffers, such as a config.
    """
    memo: dict[int, Any] = {id(value): value for value in _find_shared_objects(model)}
    memo |= {
        id(parameter): nn.Parameter(convert(parameter.detach()), parameter.requires_grad)
        for parameter in model.parameters()
    }
    # `deepcopy` rejects non-leaf tensors, such as the weight that weight norm has computed.
    attributes = (
        x for module in model.modules() for x in vars(module).values() if isinstance(x, Tensor)
    )
    memo |= {id(x): x.detach() for x in attributes if not x.is_leaf}
    memo |= {id(x): x.to("cpu", copy=True) for x in model.buffers()}
    return copy.deepcopy(model, memo)


def refers_to(value: Any, predicate: Callable[[Any], bool]) -> bool:
    """Return whether `copy.deepcopy(value)` would reach an object that satisfies `predicate`."""
    pending, visited_ids = [value], set()
    while pending:
        item = pending.pop()
        if predicate(item):
            return True
        is_atomic = isinstance(item, type | types.ModuleType | types.FunctionType | Tensor)
        if not is_atomic and id(item) not in visited_ids:
            visited_ids.add(id(item))
            pending += gc.get_referents(item)
    return False


def _get_bound_objects(function: Any) -> list[Any]:
    if isinstance(function, functools.partial):
        return [*_get_bound_objects(function.func), *function.args, *function.keywords.values()]
    return [function.__self__] if isinstance(function, types.MethodType) else []


def _find_shared_objects(model: nn.Module) -> Iterable[Any]:
    copied_ids = set(map(id, [*model.modules(), *model.parameters(), *model.buffers()]))

    def is_copied(item: Any) -> bool:
        return id(item) in copied_ids

    for module in model.modules():
        for name, value in vars(module).items():
            if name not in MODULE_TABLES and not refers_to(value, is_copied):
                yield value
        for hook in (hook for table in HOOK_TABLES for hook in getattr(module, table).values()):
            targets = _get_bound_objects(hook) or [hook]
            yield from (target for target in targets if not is_copied(target))
