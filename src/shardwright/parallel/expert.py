"""Expert parallelism: each rank holds some experts, and rows are exchanged by all-to-all."""

from collections.abc import Callable

import torch
from torch import Tensor

from shardwright.kernels.grouped_matmul import SelectRowsFunction
from shardwright.model.parallel_hooks import ExpertParallelHooks
from shardwright.parallel.collectives import Communicator, all_reduce, all_to_all
from shardwright.parallel.mesh import Mesh


class AllToAllDispatch(ExpertParallelHooks):
    """Sends each row to its expert's rank, and returns the outputs in the original order."""

    def __init__(self, mesh: Mesh) -> None:
        self.size, self.has_sharded_tokens = mesh.ep.size(), mesh.tokens.size() > 1
        self.ep, self.tokens = Communicator(mesh.ep), Communicator(mesh.tokens)

    def sum_over_token_ranks(self, x: Tensor) -> Tensor:
        return all_reduce(x, self.tokens.handle) if self.has_sharded_tokens else x

    def dispatch_rows(
        self, rows: Tensor, weights: Tensor, counts: Tensor, apply_experts: Callable[..., Tensor]
    ) -> Tensor:
        if self.size == 1:
            return apply_experts(rows, weights, counts)
        handle, ones = self.ep.handle, [1] * self.size
        counts = counts.view(self.size, -1)
        received_counts = all_to_all(counts, handle, ones, ones)  # [source rank, local expert]
        # This is the layer's only device synchronization: the host needs the transfer sizes.
        rank_counts = torch.stack([counts, received_counts]).sum(2)
        send_sizes, receive_sizes = self.read_row_counts(rank_counts, len(rows))
        rows, weights = (all_to_all(x, handle, send_sizes, receive_sizes) for x in (rows, weights))

        # The rows arrive sorted by rank and then by expert, but the matmuls need them by expert.
        experts = torch.arange(counts.shape[1], device=rows.device).repeat(self.size)
        row_experts = experts.repeat_interleave(received_counts.flatten(), output_size=len(rows))
        order = row_experts.argsort(stable=True)
        inverse = order.argsort()
        rows, weights = (
            SelectRowsFunction.apply(x, order, inverse, _reorder_rows) for x in (rows, weights)
        )
        rows = apply_experts(rows, weights, received_counts.sum(0))
        rows = SelectRowsFunction.apply(rows, inverse, order, _reorder_rows)
        return all_to_all(rows, handle, receive_sizes, send_sizes)


def _reorder_rows(x: Tensor, index: Tensor) -> Tensor:
    return x.index_select(0, index)
