"""Gradient hooks on the caller's parameters, which pickling and sharding would both drop."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from shardwright.errors import InputError


class ParameterHooks(NamedTuple):
    """The hooks of one parameter. Unlike the parameter's own tables, this can be pickled."""

    parameter: nn.Parameter
    gradient_hooks: list[Callable[[Tensor], Tensor | None]]
    post_accumulate_hooks: list[Callable[[Tensor], Any]]

    def run_hooks(self, name: str, value: Tensor, gradient: Tensor) -> tuple[Tensor, Tensor]:
        """Run the hooks as backward would, and return the value and gradient that they leave.

        A hook may refer to the caller's parameter, so that holds `value` meanwhile.
        """
        parameter = self.parameter
        previous_value, previous_gradient = parameter.data, parameter.grad
        parameter.data = value.to(parameter, copy=True).view_as(parameter)
        rounded_value = parameter.detach().clone()
        gradient = gradient.to(parameter).view_as(parameter)
        try:
            with torch.no_grad():
                for gradient_hook in self.gradient_hooks:
                    if (result := gradient_hook(gradient)) is not None:
                        gradient = result
                parameter.grad = gradient
                for post_accumulate_hook in self.post_accumulate_hooks:
                    post_accumulate_hook(parameter)
            if parameter.grad is None:
                raise InputError(
                    f"a hook on {name} removes its gradient, as an optimizer in backward does; "
                    "remove that hook and choose the optimizer with optim.name"
                )
            is_written = (parameter != rounded_value).view_as(value).to(value.device)
            written_value = parameter.detach().to(value).view_as(value)
            new_gradient = parameter.grad.to(value).view_as(value)
            return torch.where(is_written, written_value, value), new_gradient
        finally:
            parameter.data, parameter.grad = previous_value, previous_gradient


def collect_parameter_hooks(model: nn.Module) -> dict[str, ParameterHooks]:
    """Return the hooks of each parameter that has any, by parameter name."""
    hooks_by_name = {}
    for name, parameter in model.named_parameters():
        tables = parameter._backward_hooks, parameter._post_accumulate_grad_hooks
        if any(tables):
            hook_lists = (list(table.values()) if table else [] for table in tables)
            hooks_by_name[name] = ParameterHooks(parameter, *hook_lists)
    return hooks_by_name
