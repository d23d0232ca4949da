"""This process's membership in the job: its rank, its device and the control collectives."""

import contextlib
import gc
import itertools
import os
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from datetime import timedelta
from typing import Any, TypeVar, cast
from urllib.parse import unquote

import torch
import torch.distributed as dist

from shardwright import files
from shardwright.environment import override_environment
from shardwright.errors import InputError, MissingDeviceError, RunError
from shardwright.layout import hardware
from shardwright.layout.hardware import Hardware, count_cores
from shardwright.parallel import messages
from shardwright.parallel.bootstrap import Rendezvous, count_ranks_per_host, share_message_key
from shardwright.parallel.messages import MessageCodec
from shardwright.runtime import device as devices
from shardwright.settings.schema import TrainSettings

T = TypeVar("T")

# The timeout of all collectives between steps, where a slow disk must not look like a hung rank.
CONTROL_TIMEOUT = timedelta(hours=24)
_join_counter = itertools.count()


@dataclass
class World:
    """All ranks of a job, as one of them sees them. Every method is collective."""

    rank: int
    size: int
    device: torch.device
    hardware: Hardware
    timeout: timedelta  # for the collectives of a step
    groups: dict[str, dist.ProcessGroup] = field(default_factory=dict)  # by their members
    ranks_per_host: int = 1  # 1 unless each host has the same number of consecutive ranks
    store: Any = None
    control_group: dist.ProcessGroup | None = None  # for the methods; None is the default group
    codec: MessageCodec = field(default_factory=MessageCodec)

    def gather_objects(self, value: T) -> list[T]:
        """Return every rank's `value`, which must be plain data as `plain_data` defines it."""
        received = messages.all_gather_bytes(
            self.codec.encode(value), self.control_group, self.device
        )
        return [self.codec.decode(message) for message in received]

    def run_on_rank_zero(self, function: Callable[[], T]) -> T:
        """Call `function` on rank 0, and return its result or raise its error on all ranks.

        The result must be plain data.
        """
        result: Any = None
        failure = None
        if dist.get_rank(self.control_group) == 0:
            try:
                result = function()
            except (InputError, RunError) as error:
                failure = error
            message = self.codec.encode((result, failure))
            messages.broadcast_bytes(message, self.control_group, self.device)
        else:
            message = messages.broadcast_bytes(b"", self.control_group, self.device)
            result, failure = self.codec.decode(message)
        if failure:
            raise failure
        return result

    def barrier(self) -> None:
        dist.barrier(self.control_group)

    def for_background_thread(self) -> "World":
        """Return this world with a separate control group, for the collectives of one thread."""
        if "background" not in self.groups:
            group = dist.new_group(timeout=CONTROL_TIMEOUT)
            self.groups["background"] = cast(dist.ProcessGroup, group)
        return replace(self, control_group=self.groups["background"])


def select_device(requested: str, local_rank: int, local_rank_count: int) -> torch.device:
    gpu_count = 0 if requested == "cpu" else torch.cuda.device_count()
    if not gpu_count and requested == "cuda":
        raise MissingDeviceError("train.device = cuda, but PyTorch finds no GPU")
    if 0 < gpu_count < local_rank_count:
        noun = "GPUs" if gpu_count > 1 else "GPU"
        raise MissingDeviceError(
            f"{local_rank_count} ranks on a host with {gpu_count} {noun}: "
            f"set parallel.ranks to at most {gpu_count}, or train.device = cpu"
        )
    return torch.device("cuda", local_rank) if gpu_count else torch.device("cpu")


@contextlib.contextmanager
def join_world(train: TrainSettings, rendezvous: str | Rendezvous) -> Iterator[World]:
    """Join the ranks that `torchrun`'s environment variables describe.

    `rendezvous` is a connected store, or the URL of a file in a private directory of this host.
    """
    rank, size = int(os.getenv("RANK", "0")), int(os.getenv("WORLD_SIZE", "1"))
    ranks_per_host = declared_rank_count = hardware.get_local_world_size()
    device = select_device(train.device, int(os.getenv("LOCAL_RANK", "0")), declared_rank_count)
    if dist.is_initialized():
        raise InputError("Shardwright sets up torch.distributed itself; drop init_process_group")
    files.raise_open_file_limit()
    with contextlib.ExitStack() as stack:
        if isinstance(rendezvous, str):
            rendezvous = _open_file_rendezvous(rendezvous, size)
        elif "LOCAL_WORLD_SIZE" not in os.environ:
            rank_count, is_regular = count_ranks_per_host(rendezvous.store, rank, size)
            stack.enter_context(override_environment({"LOCAL_WORLD_SIZE": str(rank_count)}))
            ranks_per_host = rank_count if is_regular else 1
        if rendezvous.is_loopback or declared_rank_count == size:  # no other host takes part
            for variable in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
                os.environ[variable] = "lo0" if sys.platform == "darwin" else "lo"
        local_rank_count = hardware.get_local_world_size()
        _configure_device(device, train, local_rank_count)
        gc.freeze()  # otherwise each full collection traverses all objects of torch's import
        codec = MessageCodec(rendezvous.message_key)
        stack.enter_context(codec.guard_object_collectives())
        dist.init_process_group("gloo", None, CONTROL_TIMEOUT, size, rank, rendezvous.store)
        world = World(
            rank,
            size,
            device,
            devices.describe_device(device, local_rank_count),
            timedelta(seconds=train.timeout),
            ranks_per_host=ranks_per_host,
            store=rendezvous.store,
            codec=codec,
        )
        try:
            yield world
        except BaseException:
            if size == 1:  # with more, a clean exit would wait for hung ranks
                _leave_world(world)
            raise
        _leave_world(world)


def _open_file_rendezvous(url: str, size: int) -> Rendezvous:
    # PyTorch's handler of such URLs would hang on a path that contains %20.
    file_store = dist.FileStore(unquote(url.removeprefix("file://")), size)
    file_store.set_timeout(CONTROL_TIMEOUT)
    store = dist.PrefixStore(str(next(_join_counter)), file_store)
    return Rendezvous(store, share_message_key(store), is_loopback=True)


def _configure_device(device: torch.device, train: TrainSettings, local_rank_count: int) -> None:
    if device.type == "cuda":
        torch.cuda.set_device(device)
    else:
        devices.avoid_preempting()
    if device.type == "cuda" and train.offload == "none":
        torch.set_num_threads(1)  # the host has only tiny tensors, for which threads are slower
    elif "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(
            max(1, min(torch.get_num_threads(), count_cores()) // local_rank_count)
        )


def _leave_world(world: World) -> None:
    world.barrier()
    world.groups.clear()
    gc.collect()  # Gloo can hang if a group outlives this
    dist.destroy_process_group()
    gc.unfreeze()
