"""Detecting a loss function that reaches the caller's module in place of its sharded copy."""

import contextlib
import functools
from collections.abc import Iterator, Sequence

from torch import nn

from shardwright.errors import InputError


@contextlib.contextmanager
def refuse_original_module(
    original: nn.Module | None, watched_names: Sequence[str]
) -> Iterator[None]:
    """Raise if `original` gets a gradient, or the module of one of `watched_names` is called."""
    if original is None:
        yield
        return
    parameters = dict(original.named_parameters())
    versions = {name: _get_gradient_version(parameter) for name, parameter in parameters.items()}
    with contextlib.ExitStack() as stack:
        for name in watched_names:
            module = original.get_submodule(name.rpartition(".")[0])
            stack.enter_context(
                module.register_forward_pre_hook(functools.partial(_raise_original_used, name))
            )
        yield
    for name, parameter in parameters.items():
        if _get_gradient_version(parameter) != versions[name]:
            _raise_original_used(name)


def _get_gradient_version(parameter: nn.Parameter) -> int:
    return -1 if parameter.grad is None else parameter.grad._version


def _raise_original_used(name: str, *_: object) -> None:
    raise InputError(
        f"{name} is reached through a closure or a global, and so not in the sharded "
        "copy; use the model that the loss is given, and methods in place of lambdas"
    )
