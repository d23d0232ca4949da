"""The optimizer step of this rank's shards. Clipping and skipping are decided on the device."""

from collections.abc import Callable, Collection, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim.adamw import adamw
from torch.optim.sgd import sgd

from shardwright.kernels.gradient_norm import compute_squared_norm
from shardwright.optim.muon import Muon
from shardwright.optim.staging import StagingArea
from shardwright.parallel.shard import Shard
from shardwright.parallel.sharded_model import ShardedModel
from shardwright.runtime.profiler_ranges import record_range
from shardwright.settings.schema import Settings

# The elements updated at a time, if the update needs copies or reads from disk.
_CHUNK_ELEMENTS = 1 << 23
_MUON_SLOT = "muon"


class _ShardChunk(NamedTuple):
    shard: Shard
    rows: slice
    update_count: Tensor  # the fused kernels need one for each tensor


class Optimizer:
    """SGD, AdamW or Muon. The state is plain tensors like the shards, so it reshards like them."""

    def __init__(self, model: ShardedModel, settings: Settings) -> None:
        optim = self.settings = settings.optim
        self.shards = [shard for shard in model.shards if shard.is_trained]
        self._offload_target = model.offload_target
        self._staging = StagingArea(model.mesh.world.device)
        is_muon = optim.name == "muon"
        muon_shards = [shard for shard in self.shards if is_muon and shard.role == "hidden"]
        fused_shards = [shard for shard in self.shards if not (is_muon and shard.role == "hidden")]
        self._slots = ["exp_avg", "exp_avg_sq"]
        if optim.name == "sgd":
            self._slots = ["momentum"] if optim.momentum else []
        shards_by_slot = dict.fromkeys(self._slots, fused_shards)
        if is_muon:
            shards_by_slot[_MUON_SLOT] = muon_shards
        state_dtype = torch.bfloat16 if optim.moments == "bf16" else torch.float32
        self.state = {
            slot: {
                shard: self._offload_target.allocate_zeros(shard.local.shape, state_dtype)
                for shard in shards
            }
            for slot, shards in shards_by_slot.items()
        }
        self._muon = None
        if muon_shards:
            muon_dtype = torch.bfloat16 if model.dtype == torch.bfloat16 else torch.float32
            self._muon = Muon(muon_shards, model.mesh.stage, optim, muon_dtype, self._staging)
        self._update_count = torch.zeros((), device=self._staging.device)
        self._missed_updates: dict[str, Tensor] = {}
        is_chunked = self._offload_target.is_offloading or optim.moments == "bf16"
        self._batches = self._create_batches(fused_shards, is_chunked)

    def _create_batches(self, shards: list[Shard], is_chunked: bool) -> list[list[_ShardChunk]]:
        """Group the chunks by fused kernel call. The kernels do not accept empty shards."""
        batches: dict[object, list[_ShardChunk]] = {}
        for shard in (shard for shard in shards if shard.local.numel()):
            row_count, row_elements = len(shard.local), shard.local[0].numel()
            chunk_rows = max(1, _CHUNK_ELEMENTS // row_elements) if is_chunked else row_count
            for start in range(0, row_count, chunk_rows):
                chunk = _ShardChunk(
                    shard, slice(start, start + chunk_rows), self._update_count.clone()
                )
                key = (shard, start) if is_chunked else (len(shard.shape), shard.role == "table")
                batches.setdefault(key, []).append(chunk)
        return list(batches.values())

    @property
    def update_count(self) -> int:
        """The number of updates applied so far. Skipped steps do not count."""
        return int(self._update_count)

    @property
    def missed_updates(self) -> dict[str, int]:
        """By parameter name, the number of updates in which the parameter was unused."""
        return {name: int(count) for name, count in self._missed_updates.items()}

    def set_update_counts(self, update_count: int, missed_updates: dict[str, int]) -> None:
        self._update_count.fill_(update_count)
        self._missed_updates = {
            name: torch.full_like(self._update_count, count)
            for name, count in missed_updates.items()
        }
        for chunk in (chunk for batch in self._batches for chunk in batch):
            chunk.update_count.fill_(update_count - missed_updates.get(chunk.shard.name, 0))

    def reset_state(self) -> None:
        self.set_update_counts(0, {})
        for tensors in self.state.values():
            for tensor in tensors.values():
                tensor.zero_()

    @record_range("optimizer")
    def compute_squared_gradient_norm(self, is_selected: Callable[[Shard], bool]) -> Tensor:
        """Return this rank's term of the selected gradients' squared norm, a sum over all ranks."""
        by_replica_count: dict[int, list[Tensor]] = {}
        for shard in self.shards:
            if is_selected(shard) and shard.local.numel():
                by_replica_count.setdefault(shard.replica_count, []).append(shard.local_grad)
        terms = (
            self._sum_squares(grads) / replica_count
            for replica_count, grads in by_replica_count.items()
        )
        return sum(terms, self._update_count.new_zeros((), dtype=torch.float64))

    def _sum_squares(self, grads: list[Tensor]) -> Tensor:
        if not self._offload_target.is_offloading:
            return compute_squared_norm(grads)
        squares = [
            compute_squared_norm([self._staging.load_tensor(chunk)])
            for grad in grads
            for chunk in grad.split(max(1, _CHUNK_ELEMENTS // grad[0].numel()))
        ]
        return torch.stack(squares).sum()

    @record_range("optimizer")
    @torch.no_grad()
    def step(
        self,
        lr: float,
        norm: Tensor,
        skip: Tensor,
        seed: int,
        gradient_scale: Tensor | float = 1,
        skipped_shards: Collection[Shard] = (),
    ) -> None:
        """Clip by the global `norm`, update unless `skip`, and free the gradients.

        The gradients are `gradient_scale` times too large, but `norm` is not. Like unused
        parameters in PyTorch, `skipped_shards` get neither weight decay nor momentum. `seed` is for
        stochastic rounding.
        """
        self._staging.seed = seed
        clip = self.settings.clip
        # The fused kernels divide by the scale as they read the gradients, which saves a pass.
        clip_factor = ((norm + 1e-6) / clip).clamp(min=1) if clip else torch.ones_like(norm)
        scale = (clip_factor * gradient_scale).float()
        skipped = skip.float()
        batches = self._batches
        if skipped_shards:
            batches = [
                remaining
                for batch in batches
                if (remaining := [chunk for chunk in batch if chunk.shard not in skipped_shards])
            ]
        for index, batch in enumerate(batches):
            if not self._offload_target.is_offloading:
                self._update_batch(batch, lr, scale, skipped)
                continue
            if index + 1 < len(batches):
                next_batch = batches[index + 1]
                self._offload_target.read_ahead(
                    [*self._get_updated_tensors(next_batch), *self._get_gradients(next_batch)]
                )
            with self._staging.use_stream(index):
                self._update_batch(batch, lr, scale, skipped)
        if self._muon:
            self._muon.step(self.state[_MUON_SLOT], lr, scale, skip, skipped_shards)
        if self._offload_target.is_offloading:
            self._staging.synchronize()
        self._update_count += 1 - skipped
        for shard in skipped_shards:
            self._missed_updates[shard.name] = 1 - skipped + self._missed_updates.get(shard.name, 0)
        for shard in self.shards:
            shard.tensor.grad = None

    def _get_gradients(self, batch: list[_ShardChunk]) -> Iterable[Tensor]:
        return (chunk.shard.local_grad[chunk.rows] for chunk in batch)

    def _get_updated_tensors(self, batch: list[_ShardChunk]) -> list[Tensor]:
        """Return the weights of `batch`, followed by its tensors of each slot."""
        state = [
            self.state[slot][chunk.shard][chunk.rows] for slot in self._slots for chunk in batch
        ]
        return [chunk.shard.local[chunk.rows] for chunk in batch] + state

    def _update_batch(
        self, batch: list[_ShardChunk], lr: float, scale: Tensor, skip: Tensor
    ) -> None:
        optim = self.settings
        shard, rows, _ = batch[0]  # all chunks of a batch have the same role and dimension count
        grads = list(map(self._staging.load_tensor, self._get_gradients(batch)))
        options: dict[str, Any] = {
            "lr": lr * optim.table_gain if shard.role == "table" else lr,
            "weight_decay": optim.weight_decay if len(shard.shape) > 1 else 0.0,
            "grad_scale": scale,
            "found_inf": skip,
            "fused": True,
            "maximize": False,
        }
        key = shard.name, shard.offset, rows.start
        with self._staging.modify_tensors(self._get_updated_tensors(batch), key) as tensors:
            size = len(batch)
            weights, means, squares = tensors[:size], tensors[size : 2 * size], tensors[2 * size :]
            if optim.name == "sgd":
                options |= {"momentum": optim.momentum, "dampening": 0, "nesterov": False}
                sgd(weights, grads, list(means), **options)
            else:
                options |= {"beta1": optim.beta1, "beta2": optim.beta2, "eps": optim.eps}
                update_counts = [chunk.update_count for chunk in batch]
                adamw(weights, grads, means, squares, [], update_counts, amsgrad=False, **options)
