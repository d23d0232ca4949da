"""The time of a collective, from the placement of its ranks in the network."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from shardwright.settings.schema import ParallelSettings

_HOSTS_PER_LEAF = 32


class NetworkLink(NamedTuple):
    bandwidth: float  # bytes/s out of one rank, while all ranks send
    latency: float  # seconds per hop


class GroupPlacement(NamedTuple):
    """How many of a process group's ranks share a host, and how many share a leaf switch."""

    size: int
    ranks_per_host: int
    ranks_per_leaf: int


@dataclass(frozen=True)
class Network:
    """A topology of local links within each domain (a host or a pod) and remote links between."""

    rank_count: int
    domain_size: int  # the number of ranks that local links connect
    local: NetworkLink
    remote: NetworkLink
    oversubscription: float = 1.0
    fabric: str = "switch"

    def locate_group(
        self, parallel: ParallelSettings, size: int, stride: int = 1
    ) -> GroupPlacement:
        """Return the placement of `size` ranks of one stage, `stride` apart within that stage.

        Ranks are ordered as in `parallel.mesh`: [dp, pp, cp, tp].
        """
        inner_size = parallel.tp * parallel.cp

        def count_members(span: int) -> int:
            if span >= self.rank_count:
                return size
            stage_ranks = min(span, inner_size) * max(1, span // (inner_size * parallel.pp))
            return math.gcd(size, max(1, stage_ranks // stride))

        leaf_size = self.domain_size * _HOSTS_PER_LEAF
        return GroupPlacement(size, count_members(self.domain_size), count_members(leaf_size))

    def estimate_all_gather(self, group: GroupPlacement, byte_count: float) -> float:
        """Return the seconds of an all-gather or reduce-scatter whose full tensor is `byte_count`.

        The collective runs as rings, which use the network port of every member in a host.
        """
        size, ranks_per_host, ranks_per_leaf = group
        if size == 1:
            return 0.0
        host_count = size // ranks_per_host
        bandwidth = math.inf
        if ranks_per_host > 1:
            bandwidth = self._compute_local_bandwidth(ranks_per_host)
        if host_count > 1:
            cross_leaf_fraction = ranks_per_host / ranks_per_leaf if ranks_per_leaf < size else 0
            host_bandwidth = ranks_per_host * self._compute_remote_bandwidth(cross_leaf_fraction)
            bandwidth = min(bandwidth, host_bandwidth)
        if self.fabric == "torus":
            local_hops = _sum_torus_axis_lengths(ranks_per_host) / 2
        else:
            local_hops = size - host_count
        latency = local_hops * self.local.latency + (host_count - 1) * self.remote.latency
        return latency + byte_count * (size - 1) / size / bandwidth

    def estimate_all_to_all(self, group: GroupPlacement, byte_count: float) -> float:
        """Return the seconds of an all-to-all in which each rank has `byte_count` of input."""
        size, ranks_per_host, ranks_per_leaf = group
        if size == 1:
            return 0.0
        local_bytes = byte_count * (ranks_per_host - 1) / size
        local_seconds = local_bytes / self._compute_local_bandwidth(ranks_per_host)
        if self.fabric == "torus":  # On average, a byte crosses a quarter of every axis.
            local_seconds *= max(1, _sum_torus_axis_lengths(ranks_per_host) / 4)
        if ranks_per_host == size:
            return self.local.latency + local_seconds
        remote_bytes = byte_count * (size - ranks_per_host) / size
        cross_leaf_fraction = (size - ranks_per_leaf) / (size - ranks_per_host)
        remote_seconds = remote_bytes / self._compute_remote_bandwidth(cross_leaf_fraction)
        return self.remote.latency + max(local_seconds, remote_seconds)

    def estimate_send(self, span: int, byte_count: float) -> float:
        """Return the seconds of a send over the slowest link among `span` consecutive ranks."""
        is_local = self.rank_count <= self.domain_size or self.domain_size % span == 0
        link = self.local if is_local else self.remote
        return link.latency + byte_count / link.bandwidth

    def _compute_local_bandwidth(self, rank_count: int) -> float:
        if self.fabric == "mesh":  # There is one link to each peer.
            return self.local.bandwidth * max(rank_count - 1, 1)
        if self.fabric == "torus":  # There are two links along each axis that the ranks span.
            return self.local.bandwidth * (2 * _count_torus_axes(rank_count))
        return self.local.bandwidth

    def _compute_remote_bandwidth(self, cross_leaf_fraction: float) -> float:
        """Return the bandwidth if that fraction of the traffic between hosts leaves its leaf."""
        return self.remote.bandwidth / max(1, self.oversubscription * cross_leaf_fraction)


def _count_torus_axes(rank_count: int) -> int:
    if rank_count > 256:
        return 3
    return 2 if rank_count > 16 else 1


def _sum_torus_axis_lengths(rank_count: int) -> float:
    axis_count = _count_torus_axes(rank_count)
    return axis_count * rank_count ** (1 / axis_count)
