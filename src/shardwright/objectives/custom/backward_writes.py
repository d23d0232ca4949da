"""Detection of writes to parameters by user code that runs during backward.

That code is the backward hooks of modules and activations, and the `backward` methods of autograd
functions. It runs once for each micro-batch, on gathered weights that are then freed, so its writes
would be lost.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NoReturn

from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from shardwright.errors import InputError
from shardwright.kernels.checksum import compute_checksum
from shardwright.objectives.custom.write_interception import WriteInterceptor, is_allocated
from shardwright.parallel.shard import Shard
from shardwright.runtime import torch_compat

_TRUSTED_PACKAGES = ("torch.", "shardwright.")  # FSDP2's hooks gather into the parameters


class BackwardWriteGuard:
    """Raises InputError for a write in backward. `shards` is keyed by parameter, and may grow.

    Interception starts at the first call of user code, and lasts until backward ends, so a model
    without such code is not slowed. Intercepted writes are checked by checksum after each call,
    before ZeRO-3 frees the parameter. Others are found by the version counters after backward.
    """

    def __init__(self, model: nn.Module, shards: Mapping[Tensor, Shard]) -> None:
        self._shards = shards
        self._hook_tables = torch_compat.get_global_backward_hooks()
        for module in model.modules():
            self._hook_tables += [module._backward_pre_hooks, module._backward_hooks]
        self._wrappers: dict[int, Callable[..., Any]] = {}  # by hook id; new ones would recompile
        self._allows_external_writes = False
        self._interceptor = WriteInterceptor(self._record_access)
        self._exit_stack: contextlib.ExitStack | None = None  # set during backward
        self._is_intercepting = False
        self._versions: dict[Tensor, int] = {}  # from the start of interception
        self._accessed: set[Tensor] = set()
        # For each active call of user code, the previous checksums of the parameters it accessed.
        self._checksum_stack: list[dict[Tensor, int | None]] = []

    @contextlib.contextmanager
    def wrap_hooks(self, allows_external_writes: bool) -> Iterator[None]:
        """Wrap one forward pass, which attaches the backward hooks to the graph."""
        hooks = [(table, key, hook) for table in self._hook_tables for key, hook in table.items()]
        for table, key, hook in hooks:
            wrapper = functools.partial(self._call_user_code, hook)
            table[key] = self._wrappers.setdefault(key, wrapper)
        self._allows_external_writes = allows_external_writes
        register_hook = Tensor.register_hook

        def register_wrapped_hook(tensor: Tensor, hook: Callable[..., Any]) -> Any:
            if not (tensor.is_leaf or _is_trusted(getattr(hook, "func", hook))):
                hook = functools.partial(self._call_user_code, hook)
            return register_hook(tensor, hook)

        Tensor.register_hook = register_wrapped_hook  # type: ignore[method-assign]
        try:
            yield
        finally:
            Tensor.register_hook = register_hook  # type: ignore[method-assign]
            for table, key, hook in hooks:
                if key in table:
                    table[key] = hook

    @contextlib.contextmanager
    def check_backward(self) -> Iterator[None]:
        """Wrap the backward pass of the last forward pass."""
        self._versions, self._accessed = {}, set()
        try:
            with (
                contextlib.ExitStack() as self._exit_stack,
                torch_compat.wrap_function_backward(self._call_function),
            ):
                yield
        finally:
            self._exit_stack = None
            self._is_intercepting = False
        for parameter, version in self._versions.items():
            if parameter._version != version and parameter not in self._accessed:
                self._raise_lost_write(parameter)

    def _call_function(self, function_class: type, run_backward: Callable[[], Any]) -> Any:
        return run_backward() if _is_trusted(function_class) else self._call_user_code(run_backward)

    def _call_user_code(self, function: Callable[..., Any], *args: Any) -> Any:
        if self._exit_stack is None:  # the loss calls `autograd.grad`, and its writes are recorded
            return function(*args)
        if not self._is_intercepting:
            self._is_intercepting = True
            self._versions = {parameter: parameter._version for parameter in self._shards}
            self._exit_stack.enter_context(self._interceptor.intercept_writes())
        self._checksum_stack.append({})
        try:
            result = function(*args)
        finally:
            previous_checksums = self._checksum_stack.pop()
        for parameter, previous_checksum in previous_checksums.items():
            if _compute_local_checksum(parameter) not in (previous_checksum, None):
                self._raise_lost_write(parameter)
        return result

    def _record_access(self, parameter: Tensor) -> None:
        is_external = isinstance(parameter, nn.Parameter) and not self._allows_external_writes
        if parameter in self._shards or is_external:
            self._accessed.add(parameter)
            if self._checksum_stack and parameter not in self._checksum_stack[-1]:
                self._checksum_stack[-1][parameter] = _compute_local_checksum(parameter)

    def _raise_lost_write(self, parameter: Tensor) -> NoReturn:
        shard = self._shards.get(parameter)
        raise InputError(
            "an autograd function's backward or a backward hook writes to "
            f"{shard.name if shard else 'a parameter'}, and the write would be lost; write in the "
            "loss, or in a hook from the parameter's register_post_accumulate_grad_hook"
        )


def _is_trusted(definition: object) -> bool:
    return (getattr(definition, "__module__", None) or "").startswith(_TRUSTED_PACKAGES)


def _compute_local_checksum(parameter: Tensor) -> int | None:
    """Return the checksum of this rank's part of `parameter`, or None if ZeRO-3 has freed it."""
    local = parameter._local_tensor if isinstance(parameter, DTensor) else parameter
    return compute_checksum(local) if is_allocated(local) else None
