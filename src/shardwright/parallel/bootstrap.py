"""What ranks exchange through the job's store, before they have a process group."""

import collections
import json
import secrets
import socket
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch.distributed as dist

_BOOT_ID = Path("/proc/sys/kernel/random/boot_id")


@dataclass(frozen=True)
class Rendezvous:
    """A connected store, with keys that no earlier start of the ranks has used."""

    store: dist.Store
    message_key: bytes | None = field(repr=False)  # None if the job has no secret
    is_loopback: bool  # whether all ranks reach the store over the loopback interface


def share_message_key(store: dist.Store) -> bytes:
    """Return one random key on all ranks. Only the job must be able to read `store`."""
    return store.compare_set("message-key", "", secrets.token_hex(32))


def reduce_through_store(
    store: dist.Store, rank: int, size: int, value: str, reduce: Callable[[list[str]], Any]
) -> Any:
    """Call `reduce` on rank 0 with every rank's `value`, and return its JSON result on all."""
    store.set(f"values/{rank}", value)
    if rank == 0:
        values = store.multi_get([f"values/{index}" for index in range(size)])
        store.set("result", json.dumps(reduce([item.decode() for item in values])))
    return json.loads(store.get("result"))


def count_ranks_per_host(store: dist.Store, rank: int, size: int) -> tuple[int, bool]:
    """Return the highest rank count of a host, and whether each host has that many in a row."""
    # Containers on different machines can have one host name.
    host_id = socket.gethostname() + (_BOOT_ID.read_text() if _BOOT_ID.exists() else "")
    prefixed = dist.PrefixStore("hosts", store)
    rank_count, is_regular = reduce_through_store(prefixed, rank, size, host_id, summarize_hosts)
    return rank_count, is_regular


def summarize_hosts(host_ids: list[str]) -> tuple[int, bool]:
    rank_counts = collections.Counter(host_ids)
    highest_count = max(rank_counts.values())
    regular_order = [host_id for host_id in rank_counts for _ in range(highest_count)]
    return highest_count, host_ids == regular_order
