"""How a rank reaches the job's store: the supervisor's, or one that rank 0 starts."""

import contextlib
import itertools
import os
import socket
from pathlib import Path

import torch.distributed as dist

from shardwright.launch import stores
from shardwright.launch.endpoint import (
    Endpoint,
    SupervisorStore,
    create_listener,
    is_loopback,
    listen_on_all_interfaces,
)
from shardwright.launch.job_secret import create_secret, has_user_tls
from shardwright.layout.hardware import get_local_world_size
from shardwright.parallel.bootstrap import Rendezvous, reduce_through_store, share_message_key
from shardwright.parallel.world import CONTROL_TIMEOUT
from shardwright.runtime import torch_compat

_join_counter = itertools.count()


def connect_to_supervisor(supervisor_store: SupervisorStore) -> Rendezvous:
    endpoint = Endpoint(supervisor_store.host, supervisor_store.port)
    store = stores.connect_to_store(endpoint, supervisor_store.secret, timeout=CONTROL_TIMEOUT)
    prefixed_store = dist.PrefixStore(supervisor_store.prefix, store)
    return _create_rendezvous(prefixed_store, supervisor_store.secret, endpoint.is_local)


def connect_to_launcher(secret_path: Path | None, host_timeout: float) -> Rendezvous:
    """Join the ranks that `torchrun`'s environment variables describe.

    The store at MASTER_PORT may belong to the launcher, and accept any client. So if the job has a
    secret, that store only announces the port of an authenticated one.
    """
    rank, world_size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    host = "127.0.0.1" if get_local_world_size() == world_size else os.environ["MASTER_ADDR"]
    launcher_store = _open_launcher_store(host, rank)
    with contextlib.ExitStack() as stack:
        listener = secret = None

        def announce_store(hosts: list[str]) -> tuple[int, bool]:
            nonlocal listener, secret
            # The first node of a torchrun job may have localhost as its MASTER_ADDR.
            remote_host = next(itertools.filterfalse(is_loopback, hosts), None)
            if secret_path is None:
                return 0, remote_host is None
            secret = stack.enter_context(create_secret(secret_path))
            listener = stack.enter_context(_listen_for_ranks(host, remote_host))
            return listener.getsockname()[1], remote_host is None

        bootstrap_store = dist.PrefixStore("bootstrap", launcher_store)
        port, all_loopback = reduce_through_store(
            bootstrap_store, rank, world_size, host, announce_store
        )
        if secret_path is None:
            stores.warn_if_unauthenticated(Endpoint(host, int(os.environ["MASTER_PORT"])), None)
            return _create_rendezvous(launcher_store, None, all_loopback)

        endpoint = Endpoint(host, int(port))
        options = {"world_size": world_size, "timeout": 2 * stores.get_secret_timeout(host_timeout)}
        if listener is None:
            store, secret = stores.connect_with_secret_file(
                endpoint, secret_path, host_timeout, **options
            )
        else:
            try:  # this returns when all ranks have connected, so the secret file can be deleted
                store = stores.serve_store(host, listener, secret, **options)
            except dist.DistStoreError as error:
                raise stores.create_secret_error(endpoint, str(error)) from None
    store.set_timeout(CONTROL_TIMEOUT)
    return _create_rendezvous(store, secret, all_loopback)


def _open_launcher_store(host: str, rank: int) -> dist.Store:
    store: dist.Store
    port = int(os.environ["MASTER_PORT"])
    if os.getenv("TORCHELASTIC_USE_AGENT_STORE") == "True":
        store = dist.TCPStore(os.environ["MASTER_ADDR"], port, timeout=CONTROL_TIMEOUT)
    elif rank > 0:
        store = dist.TCPStore(host, port, timeout=CONTROL_TIMEOUT)
    else:
        try:
            listener = create_listener(host, port)
        except OSError:  # an address behind NAT, or a port that a store of this process has
            store = dist.TCPStore(
                host, port, is_master=True, timeout=CONTROL_TIMEOUT, multi_tenant=True
            )
        else:
            with listener:
                store = stores.serve_store(
                    host, listener, None, timeout=CONTROL_TIMEOUT, multi_tenant=True
                )
    # torchrun's store outlives a run and a restart, with the addresses that the ranks had then.
    prefix = f"{os.getenv('TORCHELASTIC_RESTART_COUNT')}-{next(_join_counter)}"
    return dist.PrefixStore(prefix, store)


def _listen_for_ranks(host: str, remote_host: str | None) -> socket.socket:
    """Use all interfaces only if this host cannot tell by which one the others reach it."""
    if remote_host in (None, host):
        with contextlib.suppress(OSError):
            return create_listener(host, 0)
    return listen_on_all_interfaces(0)


def _create_rendezvous(store: dist.Store, secret: str | None, all_loopback: bool) -> Rendezvous:
    message_key = None
    if secret:
        message_key = stores.derive_key(secret, "messages").encode()
    elif has_user_tls() and torch_compat.SUPPORTS_STORE_TLS:
        # Without TLS, any client could read the key from the store.
        message_key = share_message_key(store)
    return Rendezvous(store, message_key, all_loopback)
