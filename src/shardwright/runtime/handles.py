"""Handles: tensors by which an operator inside a compiled graph reaches a Python object.

A handle is an input of the graph and not a constant, so one graph serves every layer, rank and
model. The table holds its objects weakly, and has no state of any model.
"""

import itertools
import weakref
from typing import Any

import torch
from torch import Tensor

_objects: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
_numbers = itertools.count()


def create_handle(target: object) -> Tensor:
    """Return a CPU tensor that `resolve_handle` maps to `target` for as long as that lives."""
    number = next(_numbers)
    _objects[number] = target
    return torch.tensor([number], device="cpu")


def resolve_handle(handle: Tensor) -> Any:
    return _objects[int(handle)]
