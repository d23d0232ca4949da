"""A module's buffers, which forward may change, and their synchronization after each step."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from shardwright.parallel import collectives
from shardwright.parallel.collectives import Group
from shardwright.runtime.device import copy_to_device

_RUNNING_STATISTICS = ("running_mean", "running_var")


class ModuleBuffers:
    """Copies, restores and synchronizes the buffers of `model` across the ranks of `group`."""

    def __init__(self, model: nn.Module, group: Group, device: torch.device) -> None:
        self.model, self.group, self.device = model, group, device
        saved_names = model.state_dict().keys()
        self.saved_buffers = {name: x for name, x in model.named_buffers() if name in saved_names}

    def copy_values(self) -> list[Tensor]:
        return [self.model.get_buffer(name).clone() for name in self.saved_buffers]

    def restore_values(self, values: list[Tensor]) -> None:
        """Write `values` to the tensors that checkpoints use, which forward may have replaced."""
        for (name, buffer), value in zip(self.saved_buffers.items(), values, strict=True):
            module_path, _, attribute = name.rpartition(".")
            setattr(self.model.get_submodule(module_path), attribute, buffer)
            buffer.data.copy_(value)  # keeps the version that backward has saved

    def take_snapshot(self) -> Callable[[], None]:
        """Return a function that undoes later writes, also those to non-persistent buffers.

        A non-persistent buffer that forward has replaced is a cache, and keeps its new value.
        """
        values = self.copy_values()
        non_persistent = [
            (x, x.clone())
            for name, x in self.model.named_buffers()
            if name not in self.saved_buffers
        ]

        def restore_snapshot() -> None:
            self.restore_values(values)
            for buffer, value in non_persistent:
                buffer.data.copy_(value)

        return restore_snapshot

    def synchronize_values(
        self, previous_values: list[Tensor], skip: Tensor, has_samples: bool
    ) -> None:
        """Collective. Average the running statistics, and broadcast the other buffers.

        A rank that has run only padding (not `has_samples`) does not count. If `skip`, the buffers
        return to `previous_values`.
        """
        current = dict(zip(self.saved_buffers, self.copy_values(), strict=True))
        if current and self.group.size() > 1:
            local_weight = copy_to_device(torch.tensor([float(has_samples)]), self.device)
            weights = collectives.all_gather_tensor(local_weight, self.group)
            fraction = local_weight[0] / weights.sum()
            means = [
                x.mul_(fraction)
                for name, x in current.items()
                if name.endswith(_RUNNING_STATISTICS)
            ]
            collectives.all_reduce_tensors(means, self.group, self.device)
            is_source = weights.argmax() == self.group.rank()
            others = [x for name, x in current.items() if not name.endswith(_RUNNING_STATISTICS)]
            others = [x.view(-1).view(torch.uint8).mul_(is_source) for x in others]
            collectives.all_reduce_tensors(others, self.group, self.device)
        self.restore_values(
            [
                torch.where(skip, *pair)
                for pair in zip(previous_values, current.values(), strict=True)
            ]
        )
