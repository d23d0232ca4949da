"""Offload of the activations that blocks save for backward, overlapped with computation."""

import contextlib
import itertools
import math
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from shardwright.layout.rules import RESIDENT_ACTIVATION_BYTES
from shardwright.parallel.offload import OffloadTarget

_ALIGNMENT_BYTES = 256


def _get_address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


class _SavedActivations:
    """The activations of one call of a block. Autograd holds them until its backward ends."""

    def __init__(self, previous: "weakref.ref[_SavedActivations] | None") -> None:
        self.previous = previous  # the activations that backward needs next
        self.storages: dict[int, Tensor] = {}  # as uint8, by original address
        self.sizes: dict[int, int] = {}
        self.offloaded_buffer: Tensor | None = None
        self.is_in_use = False

    def split_buffer(self, buffer: Tensor) -> dict[int, Tensor]:
        parts = buffer.split(list(self.sizes.values()))
        return dict(zip(self.sizes, parts, strict=True))


class ActivationOffload:
    """Moves the oldest saved activations to `target`, and prefetches them during backward."""

    def __init__(self, target: OffloadTarget) -> None:
        self.target = target
        self.stream = torch.cuda.Stream(target.device) if target.device.type == "cuda" else None
        self._resident: list[weakref.ref[_SavedActivations]] = []
        self._latest: weakref.ref[_SavedActivations] | None = None
        self._in_flight: list[Tensor] = []  # must outlive the copy that is in flight

    def wrap_block(self, block: nn.Module) -> None:
        forward = block.forward

        def forward_with_offload(*args: Any, **kwargs: Any) -> Any:
            if not torch.is_grad_enabled():
                return forward(*args, **kwargs)
            saved = _SavedActivations(self._latest)
            gathered = (
                parameter for parameter in block.parameters() if type(parameter) is nn.Parameter
            )
            # A tuple among the inputs, such as the rotary angles, is shared by all blocks.
            tuple_arguments = (
                argument for argument in (*args, *kwargs.values()) if isinstance(argument, tuple)
            )
            shared_inputs = (
                x for argument in tuple_arguments for x in argument if isinstance(x, Tensor)
            )
            kept_addresses = set(
                map(_get_address, itertools.chain(gathered, block.buffers(), shared_inputs))
            )
            # Autograd holds the hooks even for kept tensors, so they refer to `saved` weakly.
            reference = self._latest = weakref.ref(saved)
            hooks = (
                (lambda tensor: self._pack_tensor(tensor, reference(), kept_addresses)),
                self._unpack_tensor,
            )
            with torch.autograd.graph.saved_tensors_hooks(*hooks):
                out = forward(*args, **kwargs)
            self._resident.append(reference)
            self._offload_excess()
            return out

        block.forward = forward_with_offload

    def _pack_tensor(self, tensor: Tensor, saved: Any, kept_addresses: set[int]) -> Any:
        # Expert weights are gathered after the block has started.
        if isinstance(tensor, nn.Parameter):
            return tensor.detach()
        address, storage = _get_address(tensor), tensor.untyped_storage()
        is_movable = (
            tensor.device == self.target.device and tensor.is_floating_point() and tensor.ndim
        )
        if address in kept_addresses or not (is_movable and tensor.numel()):
            return tensor.detach()
        saved.storages[address] = tensor.new_empty(0, dtype=torch.uint8).set_(storage)
        saved.sizes[address] = math.ceil(storage.nbytes() / _ALIGNMENT_BYTES) * _ALIGNMENT_BYTES
        return saved, address, tensor.dtype, tensor.shape, tensor.stride(), tensor.storage_offset()

    def _unpack_tensor(self, packed: Any) -> Tensor:
        if isinstance(packed, Tensor):
            return packed
        saved, address, dtype, shape, stride, offset = packed
        if not saved.is_in_use:
            saved.is_in_use = True
            self._start_reload(saved)
            self._wait_for_copies()
            previous = saved.previous() if saved.previous else None
            if previous:
                self._start_reload(previous)
        values = saved.storages[address].view(dtype)
        return values.as_strided(shape, stride, values.storage_offset() + offset)

    def _offload_excess(self) -> None:
        candidates = [
            saved for reference in self._resident if (saved := reference()) and not saved.is_in_use
        ]
        while sum(sum(saved.sizes.values()) for saved in candidates) > RESIDENT_ACTIVATION_BYTES:
            saved = candidates.pop(0)
            saved.offloaded_buffer = self.target.allocate_temporary(sum(saved.sizes.values()))
            with self._use_copy_stream(list(saved.storages.values())):
                for address, part in saved.split_buffer(saved.offloaded_buffer).items():
                    source = saved.storages.pop(address)
                    part[: len(source)].copy_(source, non_blocking=True)
        self._resident = list(map(weakref.ref, candidates))

    def _start_reload(self, saved: _SavedActivations) -> None:
        buffer, saved.offloaded_buffer = saved.offloaded_buffer, None
        if buffer is None:
            return
        self.target.read_ahead([buffer])
        if self.stream:  # a CPU reads the mapped file directly
            source, buffer = buffer, torch.empty_like(buffer, device=self.target.device)
            with self._use_copy_stream([buffer]):
                buffer.copy_(source, non_blocking=True)
        saved.storages = saved.split_buffer(buffer)

    def _wait_for_copies(self) -> None:
        if self.stream:
            torch.cuda.current_stream().wait_stream(self.stream)
        self._in_flight = []

    @contextlib.contextmanager
    def _use_copy_stream(self, tensors: list[Tensor]) -> Iterator[None]:
        """Run copies after the work queued so far, without making later work wait for them."""
        if not self.stream:
            yield
            return
        self._wait_for_copies()
        self._in_flight = tensors
        self.stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self.stream):
            yield
