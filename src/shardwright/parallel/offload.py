"""Storage of master weights, reduced gradients and optimizer state: device, host or disk."""

import bisect
import functools
import itertools
import math
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import CPUOffloadPolicy, OffloadPolicy
from torch.distributed.tensor import DTensor

from shardwright.layout.rules import is_offload_effective
from shardwright.model.block_discovery import find_first_tensor
from shardwright.parallel.shard import get_local_tensor
from shardwright.runtime.mmap_storage import MmapStorage
from shardwright.runtime.torch_compat import wrap_as_dtensor

LARGE_EMBEDDING_ELEMENTS = 1 << 26
_ALIGNMENT_BYTES = 256


class OffloadTarget:
    """Allocates tensors where `kind` says: `none` (the device), `cpu` or `disk`."""

    def __init__(self, kind: str, device: torch.device, mmap_storage: MmapStorage | None) -> None:
        self.device = device
        self._mmap_storage = mmap_storage if kind == "disk" else None
        self.is_offloading = is_offload_effective(kind, device.type)
        self.is_pinned = self.is_offloading and kind == "cpu"
        self._free_segments: list[Tensor] = []

    @property
    def fsdp_policy(self) -> OffloadPolicy:
        """The policy that makes FSDP2 copy to and from the host, on its streams if sharding."""
        is_on_host = self.is_offloading and self.device.type == "cuda"
        return CPUOffloadPolicy(self.is_pinned) if is_on_host else OffloadPolicy()

    def allocate_empty(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        if self._mmap_storage:
            return self._mmap_storage.allocate_zeros(shape, dtype)
        device = "cpu" if self.is_pinned else self.device
        return torch.empty(shape, dtype=dtype, device=device, pin_memory=self.is_pinned)

    def allocate_temporary(self, size: int) -> Tensor:
        """Return `size` bytes that are freed within the step."""
        if self._mmap_storage:
            return self._mmap_storage.allocate_temporary(size)
        return self.allocate_empty([size], torch.uint8)

    def allocate_zeros(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """Return zeros that are kept for the whole run."""
        if self.is_pinned:
            content = self._allocate_pinned(math.prod(shape) * dtype.itemsize)
            return content.view(dtype).view(shape).zero_()
        tensor = self.allocate_empty(shape, dtype)
        return tensor if self._mmap_storage else tensor.zero_()  # a new file is already zero

    def _allocate_pinned(self, size: int) -> Tensor:
        """Take `size` bytes from a slab, as PyTorch rounds pinned allocations to a power of two."""
        aligned_size = math.ceil(size / _ALIGNMENT_BYTES) * _ALIGNMENT_BYTES
        segments = self._free_segments
        if not any(len(segment) >= aligned_size for segment in segments):
            min_slab_size = max(aligned_size, min(16 * aligned_size, 1 << 32), _ALIGNMENT_BYTES)
            slab_size = 1 << (min_slab_size - 1).bit_length()
            segments.append(self.allocate_empty([slab_size], torch.uint8))
        segments.sort(key=len)
        index = bisect.bisect_left(segments, aligned_size, key=len)
        segment = segments[index]
        segments[index] = segment[aligned_size:]
        return segment[:size]

    def read_ahead(self, tensors: Iterable[Tensor]) -> None:
        if self._mmap_storage:
            self._mmap_storage.read_ahead(tensors)

    def allocate_model(self, model: nn.Module, blocks: Sequence[nn.Module]) -> None:
        """Allocate the storage of a sharded model that is on the meta device."""
        if not self.is_offloading and all(
            isinstance(parameter, DTensor) for parameter in model.parameters()
        ):
            model.to_empty(device=self.device)
            return
        buffers = {
            name: torch.empty_like(x, device=self.device) for name, x in model.named_buffers()
        }
        allocations = {
            parameter: self._allocate_parameter(parameter) for parameter in model.parameters()
        }
        # FSDP2 would pad a short shard in ordinary memory, unless it first sees a padded one.
        named_parameters = list(model.named_parameters(remove_duplicate=False))
        for variant in range(2):
            state = {name: allocations[parameter][variant] for name, parameter in named_parameters}
            model.load_state_dict(buffers | state, strict=False, assign=True)
        if self._mmap_storage:
            for parameter in model.parameters():
                if parameter.requires_grad and parameter.ndim:
                    hook = _GradientOffloadHook(self._mmap_storage)
                    parameter.register_post_accumulate_grad_hook(hook)
            weights = [list(map(get_local_tensor, block.parameters())) for block in blocks]
            for index, block in enumerate(blocks):
                block.register_forward_hook(
                    functools.partial(self._prefetch_weights, weights, index)
                )

    def _allocate_parameter(self, parameter: Any) -> tuple[nn.Parameter, ...]:
        """Return two views of a new parameter: with the padding of a short shard, and without."""
        if not isinstance(parameter, DTensor):
            return (nn.Parameter(torch.empty_like(parameter, device=self.device)),) * 2
        rows = math.ceil(len(parameter) / parameter.device_mesh.shape[-1])
        padded = self.allocate_zeros((rows, *parameter.shape[1:]), parameter.dtype)
        parts = padded, padded[: len(get_local_tensor(parameter))]
        return tuple(nn.Parameter(wrap_as_dtensor(parameter, part)) for part in parts)

    def offload_tied_gradient(self, embedding: nn.Module) -> None:
        if self._mmap_storage and self.device.type == "cpu":
            embedding.register_forward_pre_hook(self._allocate_gradient_on_disk)

    def _allocate_gradient_on_disk(self, embedding: Any, _: object) -> None:
        """A tied embedding's gradient is created by the head, and unused until backward ends."""
        weight = embedding.weight
        needs_gradient = weight.requires_grad and torch.is_grad_enabled() and weight.grad is None
        if needs_gradient and weight.numel() > LARGE_EMBEDDING_ELEMENTS:
            weight.grad = self.allocate_zeros(weight.shape, torch.float32)

    def _prefetch_weights(
        self, weights: list[list[Tensor]], index: int, *hook_arguments: Any
    ) -> None:
        """Read two blocks ahead, as FSDP2 already gathers the next block."""
        self.read_ahead(itertools.chain(*weights[index + 2 : index + 3]))
        output = find_first_tensor(hook_arguments[-1]) if index >= 2 else None
        if output is not None and output.requires_grad:
            output.register_hook(lambda _: self.read_ahead(weights[index - 2]))


class _GradientOffloadHook:
    """Moves a step's first reduced gradient to its file, where FSDP2 adds the later ones."""

    def __init__(self, mmap_storage: MmapStorage) -> None:
        self.mmap_storage, self.disk_gradient = mmap_storage, None

    def __call__(self, parameter: Any) -> None:
        if parameter.grad is not self.disk_gradient:
            reduced = get_local_tensor(parameter.grad)
            if self.disk_gradient is None:
                self.disk_gradient = wrap_as_dtensor(
                    parameter, self.mmap_storage.allocate_zeros(reduced.shape, reduced.dtype)
                )
            parameter.grad = self.disk_gradient
            get_local_tensor(parameter.grad).copy_(reduced)
