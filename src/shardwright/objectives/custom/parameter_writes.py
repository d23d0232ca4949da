"""Writes to parameters inside the loss function, such as an EMA update or a clamp.

The loss sees gathered copies of the weights, and runs once for each micro-batch and replay. For a
write to take effect once a step, it is copied to the master weights after each call, and undone
before the next.
"""

import contextlib
import zlib
from collections.abc import Iterable, Iterator, Sequence

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from shardwright.errors import InputError
from shardwright.kernels.checksum import compute_checksum
from shardwright.objectives.custom.backward_writes import BackwardWriteGuard
from shardwright.objectives.custom.write_interception import (
    DATA_DESCRIPTOR,
    WriteInterceptor,
    is_allocated,
)
from shardwright.parallel import zero
from shardwright.parallel.shard import Shard


class ParameterWrites:
    """Records the loss function's writes to parameters, so that each applies once per step."""

    def __init__(
        self, root: nn.Module, blocks: Sequence[nn.Module], shards: list[Shard], recomputes: bool
    ) -> None:
        """`root` is the FSDP root, and `root.model` has the parameters that `shards` name."""
        self._recomputes = recomputes
        self._root, self._model = root, root.get_submodule("model")
        self._shards_by_name = {shard.name: shard for shard in shards}
        self._shards: dict[Tensor, Shard] = {}  # by sharded parameter and by gathered parameter
        self._storages: dict[Tensor, Tensor] = {}  # of the gathered parameters ever accessed
        self._versions: dict[Tensor, int] = {}
        self._interceptor = WriteInterceptor(self._save_previous_value)
        self.backward_guard = BackwardWriteGuard(self._model, self._shards)
        self._is_recording = self._is_root_indexed = False
        # For each parameter that the current call accessed: its storage, and its previous value.
        self._accessed: dict[Tensor, tuple[Tensor, Tensor]] = {}
        self._previous_masters: dict[Shard, Tensor] = {}
        self._checksums: dict[str, int] = {}  # of the gathered parameters that the call changed
        self._intercepted: set[Tensor] = set()
        self._needs_regather = False
        self.digests: set[int] = set()  # of the writes of each call in this step
        self._written_names: set[str] = set()
        self.has_intercepted = False  # in any call so far
        self._index_parameters(self._model, "")
        paths = {module: path for path, module in self._model.named_modules()}
        for block in blocks:
            self._watch_block(block, paths[block])

    def _watch_block(self, block: nn.Module, path: str) -> None:
        def index_once(*_: object) -> None:  # FSDP2 creates gathered parameters at first use
            self._index_parameters(block, path)
            handle.remove()

        def commit_block(*_: object) -> None:
            if not (self._is_recording and self._accessed):  # `checkpoint` calls a block again
                return
            written_names = self._commit_writes(block.parameters())
            if written_names and self._recomputes:
                raise InputError(
                    f"a block writes to {written_names[0]}, which recompute would do twice; "
                    "set train.recompute = none, or write in the loss"
                )

        handle = block.register_forward_pre_hook(index_once)
        block.register_forward_hook(commit_block, prepend=True)  # before FSDP2 reshards

    def _index_parameters(self, module: nn.Module, path: str) -> None:
        for name, parameter in module.named_parameters(path):
            if name in self._shards_by_name:
                self._shards[parameter] = self._shards_by_name[name]
                self._versions.setdefault(parameter, parameter._version)

    def finish_step(self) -> set[str]:
        """Make the writes of the last call permanent, and return the names of those written."""
        written_names = self._written_names
        self._written_names, self.digests = set(), set()
        self._clear_previous_values()
        return written_names

    def _clear_previous_values(self) -> None:
        self._accessed, self._previous_masters = {}, {}
        self._needs_regather = False

    @contextlib.contextmanager
    def record_writes(self, allows_external_writes: bool) -> Iterator[None]:
        """Wrap one call of the loss. External parameters are those that the model does not have."""
        if not self._is_root_indexed:
            self._index_parameters(self._model, "")
            self._is_root_indexed = True
        for parameter, storage in self._storages.items():  # backward may have assigned `.data`
            DATA_DESCRIPTOR.__set__(parameter, storage)
        self._versions = {parameter: parameter._version for parameter in self._shards}
        self._checksums, self._intercepted = {}, set()
        self._is_recording = True
        try:
            with (
                self._interceptor.intercept_writes(),
                self.backward_guard.wrap_hooks(allows_external_writes),
            ):
                yield
            self._commit_writes(list(self._accessed))
        finally:
            self._is_recording = False
        self._check_parameters()
        for parameter, (_, previous_value) in self._accessed.items():
            is_refused = parameter not in self._shards and not allows_external_writes
            if is_refused and compute_checksum(parameter) != compute_checksum(previous_value):
                raise InputError(
                    f"the loss writes to a parameter of shape {list(parameter.shape)} that is not "
                    "in the model that it is given, so the write would be lost; make its module "
                    "part of the model, as with nn.ModuleDict"
                )
        self._written_names |= self._checksums.keys()
        self.digests.add(zlib.crc32(repr(sorted(self._checksums.items())).encode()))

    def _check_parameters(self) -> None:
        for parameter, version in self._versions.items():
            name = self._shards[parameter].name
            if parameter._version != version and parameter not in self._intercepted:
                raise InputError(
                    f"the loss or the model writes to {name} in a way that cannot be undone "
                    f"between micro-batches; write to {name}.data, outside compiled blocks"
                )
            if isinstance(parameter, DTensor) and parameter._backward_hooks:
                raise InputError(
                    f"the loss registers a hook on a shard of {name}, where it would never run; "
                    "register it on the model before training"
                )

    def _save_previous_value(self, parameter: Tensor) -> None:
        shard = self._shards.get(parameter)
        if shard:
            self.has_intercepted = True
            self._intercepted.add(parameter)
            if shard not in self._previous_masters:
                self._previous_masters[shard] = shard.local.clone()
        if isinstance(parameter, DTensor):
            self._needs_regather |= shard is not None
        elif isinstance(parameter, nn.Parameter) and parameter not in self._accessed:
            storage = DATA_DESCRIPTOR.__get__(parameter)
            self._accessed[parameter] = storage, storage.clone()
            if shard:
                self._storages[parameter] = storage

    def _commit_writes(self, parameters: Iterable[Tensor]) -> list[str]:
        """Copy the changed ones of `parameters` to the master weights, and return their names."""
        written_names = []
        # What ZeRO-3 has freed was committed by its block, and is gathered from the master.
        self._accessed = {
            parameter: (storage, previous_value)
            for parameter, (storage, previous_value) in self._accessed.items()
            if is_allocated(storage)
        }
        for parameter in parameters:
            if parameter not in self._accessed or parameter not in self._shards:
                continue
            shard = self._shards[parameter]
            storage, previous_value = self._accessed[parameter]
            if parameter.shape != storage.shape:
                raise InputError(f"the loss or the model changes the shape of {shard.name}")
            if parameter.data_ptr() != storage.data_ptr():  # FSDP2 gathers into `storage` only
                DATA_DESCRIPTOR.__set__(parameter, storage.copy_(parameter.detach()))
            checksum = compute_checksum(storage)
            if shard.name in self._checksums or checksum != compute_checksum(previous_value):
                self._checksums[shard.name] = checksum
                written_names.append(shard.name)
                shard.local.data.copy_(shard.get_slice(torch.atleast_1d(storage)))
        return written_names

    def undo_writes(self) -> None:
        """Revert the writes of the last call. Its backward must have ended."""
        for shard, previous_value in self._previous_masters.items():
            shard.local.data.copy_(previous_value)
        for parameter, (storage, previous_value) in self._accessed.items():
            if is_allocated(storage):
                DATA_DESCRIPTOR.__set__(parameter, storage.copy_(previous_value))
        if self._needs_regather:
            zero.reshard_modules(self._root)
        self._clear_previous_values()
