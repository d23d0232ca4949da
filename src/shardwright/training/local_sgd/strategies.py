"""The three ways in which local SGD replicas exchange weights, behind one interface.

A rank communicates with its peers: the ranks that hold the same shards in the other replicas. If a
shard is replicated within a replica, only its first copy takes part, and broadcasts the result.
"""

import abc
import contextlib
import dataclasses
import functools
import itertools
import math
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from shardwright.parallel import collectives
from shardwright.parallel.collectives import Group
from shardwright.parallel.shard import Shard
from shardwright.parallel.sharded_model import ShardedModel
from shardwright.settings.schema import Settings
from shardwright.threads import run_in_background

Slots = dict[str, dict[Shard, Tensor]]

_QUANTIZATION_BLOCK_SIZE = 256  # int8 values that share one scale
_PUSH_TAG = 1
_RESPONSE_TAG = 2


class _FlatWeights:
    """Reads and writes `shards` as one vector in host memory."""

    def __init__(self, model: ShardedModel, shards: Sequence[Shard]) -> None:
        self.model = model
        self.shards = shards
        self.primary_shards = [shard for shard in shards if shard.replica_index == 0]
        self.sizes = [shard.local.numel() for shard in self.primary_shards]

    def create_zeros(self) -> Tensor:
        return torch.zeros(sum(self.sizes))

    def read_values(self) -> Tensor:
        parts = [shard.local.flatten().cpu() for shard in self.primary_shards]
        return torch.cat([torch.zeros(0), *parts])

    def write_values(self, values: Tensor) -> None:
        """Set the weights. It is collective over the ranks of this replica."""
        for shard, part in zip(self.primary_shards, values.split(self.sizes), strict=False):
            shard.local.copy_(part.view_as(shard.local))
        self.model.broadcast_replicas(self.shards)

    def view_as_slot(self, values: Tensor) -> dict[Shard, Tensor]:
        """Return views of `values` by shard, as a checkpoint slot holds them."""
        parts = zip(self.primary_shards, values.split(self.sizes), strict=False)
        return {
            dataclasses.replace(shard, replica_count=1): part.view_as(shard.local)
            for shard, part in parts
        }


class SyncStrategy(abc.ABC):
    """Exchanges the trained weights of `model` with `peers`.

    All replicas must have the same weights at construction. `consensus` is the flat vector of the
    weights that represent all replicas, which validation and exports use.
    """

    def __init__(self, model: ShardedModel, settings: Settings, peers: Group) -> None:
        self.settings = settings.sync
        self.last_step = settings.train.steps
        self.peers = peers
        trained_shards = [shard for shard in model.shards if shard.is_trained]
        self.flat_weights = _FlatWeights(model, trained_shards)
        self.consensus = self.flat_weights.read_values()

    @abc.abstractmethod
    def handle_step_end(self, step: int) -> None:
        """Start and finish the exchanges that are due after `step`."""

    @abc.abstractmethod
    def update_consensus(self) -> None:
        """Bring `consensus` and the slots up to date. All replicas call it between two rounds."""

    def get_slots(self) -> tuple[Slots, Slots]:
        """Return the state to save: that which all replicas share, and that of this replica."""
        return {}, {}

    @contextlib.contextmanager
    def use_consensus_weights(self) -> Iterator[None]:
        """Replace this replica's weights by `consensus` in the block. An error leaves them so."""
        replica_weights = self.flat_weights.read_values()
        self.flat_weights.write_values(self.consensus)
        yield
        self.flat_weights.write_values(replica_weights)

    def close(self) -> None:
        """Finish all communication. All replicas call it after their last synchronization."""
        self.update_consensus()

    def _is_round_end(self, step: int) -> bool:
        return step % self.settings.every == 0 or step == self.last_step


def _all_reduce_mean(x: Tensor, group: Group) -> Tensor:
    dist.all_reduce(x, group=group)
    return x.div_(group.size())


def quantize_blocks(x: Tensor) -> Tensor:
    """Quantize a vector to int8 [blocks, 260]: each block has 256 values and their fp32 scale."""
    blocks = F.pad(x, (0, -len(x) % _QUANTIZATION_BLOCK_SIZE)).view(-1, _QUANTIZATION_BLOCK_SIZE)
    scales = blocks.abs().amax(1, keepdim=True).clamp(min=1e-30) / 127
    return torch.cat([(blocks / scales).round().to(torch.int8), scales.view(torch.int8)], 1)


def dequantize_blocks(packed: Tensor, size: int) -> Tensor:
    """Return the vector of `size` values that `quantize_blocks` has encoded as `packed`."""
    scales = packed[:, _QUANTIZATION_BLOCK_SIZE:].clone().view(torch.float32)
    return (packed[:, :_QUANTIZATION_BLOCK_SIZE] * scales).view(-1)[:size]


class DilocoStrategy(SyncStrategy):
    """Streaming DiLoCo: the replicas' mean weight delta is the gradient of an outer Nesterov step.

    The model's fragments are exchanged in turn, while training continues. `sync.delay` steps later,
    a fragment's weights move by `pending`: the new consensus minus the weights that were sent.
    """

    def __init__(self, model: ShardedModel, settings: Settings, peers: Group) -> None:
        super().__init__(model, settings, peers)
        # Fragments consist of whole parameters, so they are the same on every rank and layout.
        sizes = {
            name: math.prod(shape)
            for name, shape in model.parameter_shapes.items()
            if name not in model.frozen_names
        }
        offsets = dict(zip(sizes, itertools.accumulate(sizes.values(), initial=0), strict=False))
        total_size = sum(sizes.values())
        fragment_count = self.settings.fragments

        def get_fragment_index(shard: Shard) -> int:
            """Return the fragment that contains the midpoint of the shard's parameter."""
            doubled_midpoint = 2 * offsets[shard.name] + sizes[shard.name]
            return doubled_midpoint * fragment_count // (2 * total_size)

        shards = sorted(self.flat_weights.shards, key=get_fragment_index)
        self.flat_weights = _FlatWeights(model, shards)
        self.consensus = self.flat_weights.read_values()
        self.momentum = self.flat_weights.create_zeros()
        self.pending = self.flat_weights.create_zeros()
        self.residual = self.flat_weights.create_zeros()  # the error of int8 quantization
        self.fragments = [
            _FlatWeights(model, [shard for shard in shards if get_fragment_index(shard) == index])
            for index in range(fragment_count)
        ]
        fragment_sizes = [sum(fragment.sizes) for fragment in self.fragments]
        boundaries = itertools.accumulate(fragment_sizes, initial=0)
        self.spans = [slice(start, stop) for start, stop in itertools.pairwise(boundaries)]
        self._pending_exchange: Future[None] | None = None

    def get_slots(self) -> tuple[Slots, Slots]:
        replica_slots = {"pending": self.flat_weights.view_as_slot(self.pending)}
        if self.settings.deltas == "int8":
            replica_slots["residual"] = self.flat_weights.view_as_slot(self.residual)
        return {"outer": self.flat_weights.view_as_slot(self.momentum)}, replica_slots

    def _list_due_fragments(self, step: int) -> list[int]:
        """Return the fragments whose exchange starts after `step`; they are evenly staggered."""
        if step <= 0:
            return []
        every, count = self.settings.every, self.settings.fragments
        return [
            index for index in range(count) if (step - (index + 1) * every // count) % every == 0
        ]

    def handle_step_end(self, step: int) -> None:
        delay = self.settings.delay
        if step == self.last_step:
            merged_fragments = sent_fragments = list(range(self.settings.fragments))
        else:
            merged_fragments = self._list_due_fragments(step - delay) if delay else []
            sent_fragments = self._list_due_fragments(step)
        for index in merged_fragments:
            self._merge_fragment(index)
        for index in sent_fragments:
            self.update_consensus()
            sent_weights = self.fragments[index].read_values()
            self._pending_exchange = run_in_background(
                functools.partial(self._exchange_fragment, self.spans[index], sent_weights)
            )
            if step == self.last_step or not delay:
                self._merge_fragment(index)

    def _exchange_fragment(self, span: slice, sent_weights: Tensor) -> None:
        settings = self.settings
        consensus, momentum = self.consensus[span], self.momentum[span]
        delta = consensus - sent_weights
        size = len(delta)
        if size == 0:
            return
        if settings.deltas == "int8":  # the quantization error is added to the next delta
            packed = quantize_blocks(delta.add_(self.residual[span]))
            self.residual[span] = delta - dequantize_blocks(packed, size)
            gathered = collectives.all_gather_tensor(packed[None], self.peers)
            delta = torch.stack([dequantize_blocks(blocks, size) for blocks in gathered]).mean(0)
        else:
            delta = _all_reduce_mean(delta, self.peers)
        momentum.mul_(settings.momentum).add_(delta)
        consensus.sub_(delta.add_(momentum, alpha=settings.momentum), alpha=settings.lr)
        self.pending[span] = consensus - sent_weights

    def _merge_fragment(self, index: int) -> None:
        self.update_consensus()
        fragment, pending = self.fragments[index], self.pending[self.spans[index]]
        fragment.write_values(fragment.read_values() + pending)
        pending.zero_()

    def update_consensus(self) -> None:
        exchange, self._pending_exchange = self._pending_exchange, None
        if exchange:
            exchange.result()


def select_partner(replica: int, replica_count: int, round_index: int) -> int:
    """Pair the replicas round-robin. With an odd count, one replica is its own partner."""
    ring_size = replica_count - 1 + replica_count % 2
    if replica == ring_size:
        return round_index * (ring_size + 1) // 2 % ring_size
    partner = (round_index - replica) % ring_size
    return ring_size if partner == replica and ring_size < replica_count else partner


class GossipStrategy(SyncStrategy):
    """After each round, pairs of replicas average their weights. The consensus is their mean."""

    def handle_step_end(self, step: int) -> None:
        if not self._is_round_end(step):
            return
        round_index = (step - 1) // self.settings.every
        partner = select_partner(self.peers.rank(), self.peers.size(), round_index)
        if partner == self.peers.rank():
            return
        local_weights = self.flat_weights.read_values()
        partner_weights = self.flat_weights.create_zeros()
        send_work: Any = dist.isend(local_weights, group=self.peers, group_dst=partner)
        dist.recv(partner_weights, group=self.peers, group_src=partner)
        collectives.wait_for_works([send_work])
        self.flat_weights.write_values(partner_weights.add_(local_weights).div_(2))

    def update_consensus(self) -> None:
        self.consensus.copy_(_all_reduce_mean(self.flat_weights.read_values(), self.peers))


class ParameterServerStrategy(SyncStrategy):
    """Each replica serves a slice of the consensus, and applies pushed deltas as they arrive.

    Momentum is updated once per `peers.size()` pushes, so that stale deltas do not accumulate in
    it (Liu et al., 2024). If the pushes arrive together, this is `DilocoStrategy`'s update.
    """

    def __init__(self, model: ShardedModel, settings: Settings, peers: Group) -> None:
        super().__init__(model, settings, peers)
        self.momentum = self.flat_weights.create_zeros()
        self._pulled_weights = self.consensus.clone()  # the servers' last responses
        self._recent_deltas = torch.zeros_like(self._get_local_slice(self.momentum))
        self._push_count = 0
        self._steps_since_push = 0
        self._lock = threading.Lock()
        self._other_replicas = [rank for rank in range(peers.size()) if rank != peers.rank()]
        self._pending_exchange: Future[Tensor] | None = None
        self._server_threads = [
            run_in_background(functools.partial(self._serve_client, client))
            for client in self._other_replicas
        ]

    def get_slots(self) -> tuple[Slots, Slots]:
        return {"outer": self.flat_weights.view_as_slot(self.momentum)}, {}

    def _split_by_server(self, values: Tensor) -> tuple[Tensor, ...]:
        return values.tensor_split(self.peers.size())

    def _get_local_slice(self, values: Tensor) -> Tensor:
        return self._split_by_server(values)[self.peers.rank()]

    def _apply_delta(self, delta: Tensor) -> Tensor:
        """Apply a push to this server's slice of the consensus, and return a copy of the slice."""
        settings, replica_count = self.settings, self.peers.size()
        weights = self._get_local_slice(self.consensus)
        momentum = self._get_local_slice(self.momentum)
        with self._lock:
            weights.sub_(delta, alpha=settings.lr / replica_count)
            self._recent_deltas.add_(delta, alpha=1 / replica_count)
            self._push_count += 1
            if self._push_count % replica_count == 0:
                momentum.mul_(settings.momentum).add_(self._recent_deltas)
                weights.sub_(momentum, alpha=settings.lr * settings.momentum)
                self._recent_deltas.zero_()
            return weights.clone()

    def _serve_client(self, client: int) -> None:
        """Answer the pushes of `client`, until the last value of a message is 0."""
        message = torch.empty(len(self._recent_deltas) + 1)
        while True:
            dist.recv(message, group=self.peers, group_src=client, tag=_PUSH_TAG)
            if not message[-1]:
                return
            weights = self._apply_delta(message[:-1])
            dist.send(weights, group=self.peers, group_dst=client, tag=_RESPONSE_TAG)

    def _push_deltas(self, deltas: Sequence[Tensor], is_shutdown: bool = False) -> list[Any]:
        """Start sending each other server its delta, and return the pending sends."""
        works = []
        for server in self._other_replicas:
            message = F.pad(deltas[server], (0, 1), value=0 if is_shutdown else 1)
            works.append(dist.isend(message, group=self.peers, group_dst=server, tag=_PUSH_TAG))
        return works

    def handle_step_end(self, step: int) -> None:
        self._steps_since_push += 1
        if self._is_round_end(step):
            self._merge_response()
            sent_weights = self.flat_weights.read_values()
            self._steps_since_push = 0
            self._pending_exchange = run_in_background(lambda: self._exchange_weights(sent_weights))
        if self._steps_since_push >= self.settings.delay:
            self._merge_response()

    def _exchange_weights(self, sent_weights: Tensor) -> Tensor:
        """Push this replica's delta, and return the servers' new weights minus `sent_weights`."""
        deltas = self._split_by_server(self._pulled_weights - sent_weights)
        responses = self._split_by_server(self._pulled_weights)
        works: list[Any] = [
            dist.irecv(responses[server], group=self.peers, group_src=server, tag=_RESPONSE_TAG)
            for server in self._other_replicas
        ]
        works += self._push_deltas(deltas)
        responses[self.peers.rank()].copy_(self._apply_delta(deltas[self.peers.rank()]))
        collectives.wait_for_works(works)
        return self._pulled_weights - sent_weights

    def _merge_response(self) -> None:
        exchange, self._pending_exchange = self._pending_exchange, None
        if exchange:
            self.flat_weights.write_values(self.flat_weights.read_values() + exchange.result())

    def update_consensus(self) -> None:
        self._merge_response()
        dist.barrier(self.peers)  # after it, every push has been answered
        for values in (self.consensus, self.momentum):
            for server, server_slice in enumerate(self._split_by_server(values)):
                dist.broadcast(server_slice, group=self.peers, group_src=server)
        self.flat_weights.write_values(self._pulled_weights.copy_(self.consensus))

    def close(self) -> None:
        placeholders = self._split_by_server(self._pulled_weights)
        collectives.wait_for_works(self._push_deltas(placeholders, is_shutdown=True))
        for server_thread in self._server_threads:
            server_thread.result()


SYNC_STRATEGIES: dict[str, type[SyncStrategy]] = {
    "diloco": DilocoStrategy,
    "gossip": GossipStrategy,
    "server": ParameterServerStrategy,
}
