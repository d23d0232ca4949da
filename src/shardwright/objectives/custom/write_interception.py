"""A callback before each operation that may write to a parameter.

Version counters are not enough: they miss `.data`, and tell of a write only once the previous
value is gone. A `TorchFunctionMode` would slow every operator in the model.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

DATA_DESCRIPTOR: Any = Tensor.data  # reaches `.data` of a parameter without the callback
_IN_PLACE_METHODS = (
    *("add_", "sub_", "mul_", "div_", "lerp_", "addcmul_", "addcdiv_", "neg_", "abs_", "round_"),
    *("clamp_", "clamp_min_", "clamp_max_", "clip_", "renorm_", "masked_fill_"),
    *("copy_", "fill_", "zero_", "__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__"),
)


class WriteInterceptor:
    """Calls `on_access(parameter)` before each possible write, inside `intercept_writes`.

    That context patches `nn.Parameter` and `DTensor`, so it affects the whole process.
    """

    def __init__(self, on_access: Callable[[Tensor], None]) -> None:
        self._on_access = torch.compiler.disable(on_access)
        methods: dict[str, Any] = {name: self._wrap_method(name) for name in _IN_PLACE_METHODS}
        methods["data"] = property(self._get_data, self._set_data)
        self._attributes: list[tuple[type, str, Any]] = [
            *((nn.Parameter, name, method) for name, method in methods.items()),
            (DTensor, "__torch_function__", staticmethod(self._call_on_dtensor)),
        ]

    @contextlib.contextmanager
    def intercept_writes(self) -> Iterator[None]:
        previous = [(cls, name, vars(cls).get(name)) for cls, name, _ in self._attributes]
        for cls, name, attribute in self._attributes:
            setattr(cls, name, attribute)
        try:
            yield
        finally:
            for cls, name, attribute in previous:
                if attribute is None:
                    delattr(cls, name)
                else:
                    setattr(cls, name, attribute)

    def _wrap_method(self, name: str) -> Callable[..., Any]:
        def call_method(parameter: Tensor, *args: Any, **kwargs: Any) -> Any:
            self._on_access(parameter)
            return getattr(Tensor, name)(parameter, *args, **kwargs)

        return call_method

    def _get_data(self, parameter: Tensor) -> Tensor:
        self._on_access(parameter)
        return DATA_DESCRIPTOR.__get__(parameter)

    def _set_data(self, parameter: Tensor, value: Tensor) -> None:
        self._on_access(parameter)
        DATA_DESCRIPTOR.__set__(parameter, value)

    def _call_on_dtensor(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        """A block's parameters are DTensors outside its forward, and foreach bumps no version."""
        name = function.__name__
        is_data = getattr(function, "__self__", None) is DATA_DESCRIPTOR
        is_in_place = name in _IN_PLACE_METHODS or (name.endswith("_") and not name.endswith("__"))
        with torch.DisableTorchFunctionSubclass():
            if args and (is_data or is_in_place or name == "detach"):
                for tensor in args[0] if isinstance(args[0], list | tuple) else args[:1]:
                    self._on_access(tensor)
            if is_data and name == "__set__":  # assignment would not replace the local tensor
                args[0].data.copy_(args[1].detach())
                return None
            return function(*args, **(kwargs or {}))


def is_allocated(tensor: Tensor) -> bool:
    """False for a gathered parameter that ZeRO-3 has freed."""
    return tensor.untyped_storage().size() > 0
