"""Muon: momentum with orthogonalized updates. Each matrix is orthogonalized on one rank only."""

import heapq
import itertools
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from shardwright.optim.staging import StagingArea
from shardwright.parallel import collectives
from shardwright.parallel.collectives import Group
from shardwright.parallel.shard import Shard
from shardwright.settings.schema import OptimSettings

_ROUND_ELEMENTS = 1 << 25  # the elements that a rank orthogonalizes between two exchanges


def orthogonalize_matrices(x: Tensor) -> Tensor:
    """Bring the singular values of matrices [batch, rows, columns] near 1, by Newton-Schulz."""
    if x.shape[1] > x.shape[2]:
        return orthogonalize_matrices(x.mT).mT
    norms = torch.linalg.vector_norm(x, dim=(1, 2), keepdim=True, dtype=torch.float32)
    x = (x / norms.clamp(min=1e-20)).to(x.dtype)
    for _ in range(5):
        gram = x @ x.mT
        polynomial = torch.baddbmm(gram, gram, gram, beta=-4.775, alpha=2.0315)
        x = torch.baddbmm(x, polynomial, x, beta=3.4445)
    return x


class _Matrix(NamedTuple):
    shape: tuple[int, int]
    name: str
    first_row: int  # its first row in the parameter, which may be a stack of experts


class _MatrixSlice(NamedTuple):
    """The part of a matrix that one rank holds."""

    matrix: _Matrix
    rows: range  # of the parameter
    columns: range

    @property
    def element_count(self) -> int:
        return len(self.rows) * len(self.columns)

    def get_view(self, tensor: Tensor, origin: tuple[int, ...]) -> Tensor:
        """Return this slice of `tensor`, whose first element is at `origin` in the parameter."""
        row, column = self.rows.start - origin[0], self.columns.start - origin[1]
        return tensor[row : row + len(self.rows), column : column + len(self.columns)]


_Route = list[tuple[int, _MatrixSlice]]  # each slice with its peer rank, sorted by rank


@dataclass
class _ExchangeRound:
    """One rank's part in sending slices to their owners and returning the updates."""

    owned: list[_Matrix] = field(default_factory=list)
    held: _Route = field(default_factory=list)  # the local slices, with their owners
    sent: _Route = field(default_factory=list)  # those of `held` that this replica sends
    received: _Route = field(default_factory=list)  # the slices of the owned matrices
    returned: _Route = field(default_factory=list)  # the same slices, for every replica


class _SliceLocation(NamedTuple):
    """Where one rank's shard lies in a parameter, and which of its replicas the rank is."""

    first_row: int
    first_column: int
    row_count: int
    column_count: int
    replica_index: int
    replica_count: int


class Muon:
    """Updates `shards`. All ranks of `group` must hold slices of the same parameters."""

    def __init__(
        self,
        shards: list[Shard],
        group: Group,
        settings: OptimSettings,
        dtype: torch.dtype,
        staging: StagingArea,
    ) -> None:
        self.shards = {shard.name: shard for shard in shards}
        self.group, self.settings, self.dtype, self.staging = group, settings, dtype, staging
        local_locations = [
            (*shard.offset, *shard.local.shape, shard.replica_index, shard.replica_count)
            for shard in shards
        ]
        encoded = torch.tensor([local_locations], device=staging.device)
        locations_by_rank = collectives.all_gather_tensor(encoded, group).tolist()
        matrices = [matrix for shard in shards for matrix in _list_matrices(shard)]
        assignments = _assign_matrices(matrices, group.size())
        round_count = max((index + 1 for _, index in assignments.values()), default=0)
        self.rounds = [_ExchangeRound() for _ in range(round_count)]
        for matrix, (owner, round_index) in sorted(assignments.items()):
            if owner == group.rank():
                self.rounds[round_index].owned.append(matrix)
        for shard_index, shard in enumerate(shards):
            locations = [_SliceLocation(*values[shard_index]) for values in locations_by_rank]
            for sender_index, matrix in enumerate(_list_matrices(shard), shard_index):
                owner, round_index = assignments[matrix]
                self._add_routes(matrix, owner, self.rounds[round_index], locations, sender_index)
        for exchange in self.rounds:
            for route in (exchange.held, exchange.sent, exchange.received, exchange.returned):
                route.sort(key=lambda entry: entry[0])

    def _add_routes(
        self,
        matrix: _Matrix,
        owner: int,
        exchange: _ExchangeRound,
        locations: list[_SliceLocation],
        sender_index: int,
    ) -> None:
        """Of a slice's replicas, the one at `sender_index`, modulo their count, sends it."""
        rank = self.group.rank()
        stop_row = matrix.first_row + matrix.shape[0]
        for holder in range(len(locations)) if owner == rank else [rank]:
            row, column, row_count, column_count, replica_index, replica_count = locations[holder]
            rows = range(max(row, matrix.first_row), min(row + row_count, stop_row))
            part = _MatrixSlice(matrix, rows, range(column, column + column_count))
            if not part.element_count:
                continue
            is_sender = sender_index % replica_count == replica_index
            if holder == rank:
                exchange.held.append((owner, part))
                if is_sender:
                    exchange.sent.append((owner, part))
            if owner == rank:
                exchange.returned.append((holder, part))
                if is_sender:
                    exchange.received.append((holder, part))

    def step(
        self,
        momenta: dict[Shard, Tensor],
        lr: float,
        scale: Tensor,
        skip: Tensor,
        skipped_shards: Collection[Shard],
    ) -> None:
        """Collective. Update the weights from their gradients divided by `scale`, unless `skip`."""
        skips = dict.fromkeys(self.shards, skip)
        skips |= {shard.name: skip | True for shard in skipped_shards}
        step_lr = lr * ~skip
        for exchange in self.rounds:
            directions = {
                part: self._compute_direction(part, momenta, scale, skips[part.matrix.name])
                for _, part in exchange.held
            }
            owned_updates = self._orthogonalize_owned(
                exchange, self._exchange_slices(exchange.sent, directions, exchange.received)
            )
            updates = self._exchange_slices(exchange.returned, owned_updates, exchange.held)
            for part in list(updates):
                shard = self.shards[part.matrix.name]
                shard_lr = step_lr * 0 if shard in skipped_shards else step_lr
                # This matches the RMS of an AdamW update, so both use one learning rate and decay.
                gain = 0.2 * max(part.matrix.shape) ** 0.5
                master_weight = part.get_view(shard.local, shard.offset)
                with self.staging.modify_tensors([master_weight]) as (weight,):
                    weight.mul_(1 - shard_lr * self.settings.weight_decay)
                    weight.addcmul_(updates.pop(part), shard_lr, value=-gain)

    def _compute_direction(
        self, part: _MatrixSlice, momenta: dict[Shard, Tensor], scale: Tensor, skip: Tensor
    ) -> Tensor:
        shard, beta = self.shards[part.matrix.name], self.settings.beta1
        grad = self.staging.load_tensor(part.get_view(shard.local_grad, shard.offset)).div(scale)
        key = shard.name, part.rows.start, part.columns.start
        stored_momentum = part.get_view(momenta[shard], shard.offset)
        with self.staging.modify_tensors([stored_momentum], key) as (momentum,):
            momentum.lerp_(grad.masked_fill_(skip, 0), (1 - beta) * ~skip)
            return grad.lerp_(momentum, beta).to(self.dtype)  # Nesterov momentum

    def _orthogonalize_owned(
        self, exchange: _ExchangeRound, directions: dict[_MatrixSlice, Tensor]
    ) -> dict[_MatrixSlice, Tensor]:
        """Assemble the owned matrices, and orthogonalize those of each shape as one batch."""
        parts_by_matrix = defaultdict(list)
        for part in directions:
            parts_by_matrix[part.matrix].append(part)
        results: dict[_MatrixSlice, Tensor] = {}
        for shape, matrices in itertools.groupby(exchange.owned, lambda matrix: matrix.shape):
            indexed_parts = [
                (index, part)
                for index, matrix in enumerate(matrices)
                for part in parts_by_matrix[matrix]
            ]
            matrix_count = indexed_parts[-1][0] + 1
            stack = torch.empty(matrix_count, *shape, dtype=self.dtype, device=self.staging.device)
            for index, part in indexed_parts:
                part.get_view(stack[index], (part.matrix.first_row, 0)).copy_(directions[part])
            stack = orthogonalize_matrices(stack)
            for index, part in indexed_parts:
                results[part] = part.get_view(stack[index], (part.matrix.first_row, 0))
        return results

    def _exchange_slices(
        self, outgoing: _Route, values: dict[_MatrixSlice, Tensor], incoming: _Route
    ) -> dict[_MatrixSlice, Tensor]:
        """Send the `values` of the `outgoing` slices, and return those of the `incoming` ones."""
        if self.group.size() == 1:
            return values
        send_sizes, receive_sizes = [0] * self.group.size(), [0] * self.group.size()
        for sizes, route in ((send_sizes, outgoing), (receive_sizes, incoming)):
            for rank, part in route:
                sizes[rank] += part.element_count
        received = torch.empty(sum(receive_sizes), dtype=self.dtype, device=self.staging.device)
        sent = torch.cat([received[:0], *(values[part].flatten() for _, part in outgoing)])
        dist.all_to_all_single(received, sent, receive_sizes, send_sizes, self.group)
        chunks = received.split([part.element_count for _, part in incoming]) if incoming else []
        return {
            part: chunk.view(len(part.rows), -1)
            for (_, part), chunk in zip(incoming, chunks, strict=True)
        }


def _list_matrices(shard: Shard) -> list[_Matrix]:
    row_count = shard.shape[0] // shard.matrix_count
    return [
        _Matrix((row_count, shard.shape[1]), shard.name, index * row_count)
        for index in range(shard.matrix_count)
    ]


def _assign_matrices(matrices: list[_Matrix], rank_count: int) -> dict[_Matrix, tuple[int, int]]:
    """Return each matrix's owner and round. The costliest go first, to the least loaded rank."""

    def estimate_cost(matrix: _Matrix) -> int:
        short, long = sorted(matrix.shape)
        return short * short * (2 * long + short)

    assignments: dict[_Matrix, tuple[int, int]] = {}
    loads = [(0, rank) for rank in range(rank_count)]  # a heap
    round_index = 0
    round_elements = [0] * rank_count
    for matrix in sorted(matrices, key=estimate_cost, reverse=True):
        load, rank = loads[0]
        element_count = matrix.shape[0] * matrix.shape[1]
        if round_elements[rank] and round_elements[rank] + element_count > _ROUND_ELEMENTS:
            round_index += 1
            round_elements = [0] * rank_count
        heapq.heapreplace(loads, (load + estimate_cost(matrix), rank))
        assignments[matrix] = rank, round_index
        round_elements[rank] += element_count
    return assignments
