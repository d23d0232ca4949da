"""The membership of a job's hosts, through PyTorch's elastic rendezvous."""

import contextlib
import json
import os
import socket
import time
import uuid
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path
from typing import Any, TypeVar

import torch.distributed as dist
from pydantic import TypeAdapter, ValidationError
from torch.distributed.elastic import rendezvous
from torch.distributed.elastic.rendezvous.dynamic_rendezvous import (
    DynamicRendezvousHandler,
    RendezvousTimeout,
)

from shardwright.errors import RunError
from shardwright.job import host_fingerprint
from shardwright.launch import stores
from shardwright.launch.elastic.failure import Failure
from shardwright.launch.elastic.rendezvous_backend import JsonRendezvousBackend
from shardwright.launch.endpoint import Endpoint, SupervisorStore
from shardwright.launch.job_secret import create_secret
from shardwright.observe.console import format_plural
from shardwright.threads import run_in_background

T = TypeVar("T")

JOIN_TIMEOUT_SECONDS = 600  # for enough hosts to join, or for the first host to be reachable
# OSError includes TimeoutError.
_CONNECTION_ERRORS = (dist.DistError, rendezvous.RendezvousConnectionError, OSError)
_INVALID_DATA_ERRORS = (rendezvous.RendezvousStateError, ValidationError)
_FAILURE_ADAPTER = TypeAdapter(Failure)
_FINGERPRINT_ADAPTER = TypeAdapter(dict[str, str])
_RUN_ID = "shardwright"
# The rendezvous orders hosts by address, so this placeholder gives the first host index 0.
_FIRST_HOST_ADDRESS = "0"


class _MutableTimeouts(RendezvousTimeout):
    """Makes `last_call` writable. It is longer in the first round, while hosts still start."""

    last_call: Any = None


class HostRendezvous:
    """This host's membership in a job. The first host, which has the listener, serves the store.

    Each attempt starts with `join_next_round`. While it runs, `poll_hosts` must be called at
    intervals well below `host_timeout` seconds, because it sends this host's heartbeat.
    """

    def __init__(
        self,
        endpoint: Endpoint,
        valid_host_counts: range,
        host_timeout: float,
        fingerprint: dict[str, str],
        secret_path: Path | None,
    ) -> None:
        self.endpoint = endpoint
        self.valid_host_counts = valid_host_counts
        self.host_timeout = host_timeout
        self.host_index = self.host_count = 0
        self._fingerprint = fingerprint
        self._timeouts = _MutableTimeouts(timedelta(seconds=JOIN_TIMEOUT_SECONDS))
        self._timeouts.last_call = timedelta(seconds=6 * host_timeout)
        self._handler: Any = None
        # Handlers are kept alive, because one that is freed by its own thread prints an error.
        self._handlers: list[Any] = []
        self._root_store: Any = None
        self._attempt_store: Any = None  # a prefixed view of `_root_store`
        self._rank_store_prefix = ""  # of the keys that the ranks of the current attempt use
        # Otherwise the rendezvous starts a second store, which listens on all interfaces.
        os.environ["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = "1"
        self._secret_path = secret_path
        self._secret: str | None = None
        self._cleanup = contextlib.ExitStack()
        if endpoint.listener:
            self._secret = self._cleanup.enter_context(create_secret(secret_path))
            stores.warn_if_unauthenticated(endpoint, self._secret)
            self._server = stores.serve_store(endpoint.host, endpoint.listener, self._secret)
            self._server.set("fingerprint", json.dumps(fingerprint))

    def join_next_round(self, should_stop: Callable[[], bool]) -> dict[str, str] | None:
        """Wait for the other hosts, and set `host_index` and `host_count`.

        Returns environment variables for the ranks, or None once `should_stop()` is true.
        """
        future = run_in_background(self._join_with_retries)
        while not future.done():
            if should_stop():
                return None
            time.sleep(0.05)
        round_info = future.result()
        self._attempt_store = round_info.store
        self.host_index, self.host_count = round_info.rank, round_info.world_size
        self._timeouts.last_call = timedelta(seconds=self.host_timeout / 2)
        self._peer_heartbeat_count = 0
        self._peer_heartbeat_time = time.monotonic()
        variables = {}
        if "GLOO_SOCKET_IFNAME" not in os.environ:  # the host name often resolves to loopback
            variables["GLOO_SOCKET_IFNAME"] = self.endpoint.find_local_interface().name
        return variables

    def get_rank_store(self) -> SupervisorStore:
        """Return the store through which the ranks of the current attempt find each other."""
        return SupervisorStore(
            self.endpoint.host, self.endpoint.port, self._rank_store_prefix, self._secret
        )

    def _join_with_retries(self) -> Any:
        self._last_contact_time = time.monotonic()
        while True:
            try:
                if self._handler is None:
                    self._handler = self._create_handler()
                    self._handlers.append(self._handler)
                job_heartbeat_count = self._root_store.add("alive", 0)
                round_info = self._handler.next_rendezvous()
                local_address = self.endpoint.find_local_interface().address
                host_name = f"{socket.gethostname()} ({local_address})"
                round_info.store.set(f"names/{round_info.rank}", host_name)
                prefix = round_info.store.compare_set("prefix", "", uuid.uuid4().hex)
                self._rank_store_prefix = prefix.decode()
                return round_info
            except rendezvous.RendezvousTimeoutError:
                if self._root_store.add("alive", 0) > job_heartbeat_count:
                    continue  # the job is running, and has not yet stopped to admit this host
                raise RunError(
                    f"fewer than {format_plural(self.valid_host_counts[0], 'host')} joined at "
                    f"{self.endpoint} within {JOIN_TIMEOUT_SECONDS} s; cluster.min_hosts sets how "
                    "many are needed"
                ) from None
            except (rendezvous.RendezvousClosedError, rendezvous.RendezvousGracefulExitError):
                raise RunError(f"the job at {self.endpoint} has ended without this host") from None
            except _INVALID_DATA_ERRORS:
                raise self._create_invalid_data_error() from None
            except _CONNECTION_ERRORS as error:
                self._handler = None
                if time.monotonic() > self._last_contact_time + JOIN_TIMEOUT_SECONDS:
                    message = f"cannot reach cluster.address {self.endpoint}: {error}"
                    raise RunError(message) from None
                time.sleep(1)

    def _create_handler(self) -> Any:
        """Connect to the first host's store, and check that this host runs the same job."""
        with socket.create_connection((self.endpoint.host, self.endpoint.port), 2) as probe:
            # An open port counts as contact: the first host may prepare data for a long time.
            self._last_contact_time = time.monotonic()
            # The port is open before the store and its secret exist. The store closes this probe.
            probe.settimeout(3 * self.host_timeout)
            probe.shutdown(socket.SHUT_WR)
            probe.recv(1)
        store, self._secret = stores.connect_with_secret_file(
            self.endpoint,
            self._secret_path,
            self.host_timeout,
            timeout=timedelta(seconds=self.host_timeout),
        )
        self._root_store = store
        first_fingerprint = _FINGERPRINT_ADAPTER.validate_json(store.get("fingerprint"))
        difference = host_fingerprint.describe_host_difference(self._fingerprint, first_fingerprint)
        host_fingerprint.raise_on_difference(difference)
        if self.endpoint.listener:
            local_address = _FIRST_HOST_ADDRESS
        else:
            local_address = self.endpoint.find_local_interface().address
        return DynamicRendezvousHandler.from_backend(
            _RUN_ID,
            store,
            JsonRendezvousBackend(store, _RUN_ID),
            self.valid_host_counts[0],
            self.valid_host_counts[-1],
            local_address,
            self._timeouts,
            keep_alive_interval=self.host_timeout / 4,  # type: ignore[arg-type]
            keep_alive_max_attempt=4,
        )

    def _call_with_timeout(self, operation: Callable[[], T]) -> T | Failure:
        """Run a store `operation`, which would block for many minutes on a broken connection."""
        try:
            return run_in_background(operation).result(self.host_timeout)
        except _INVALID_DATA_ERRORS:
            raise self._create_invalid_data_error() from None
        except _CONNECTION_ERRORS:
            self._handler = None
            return Failure("host", f"this host has lost contact with {self.endpoint}")

    def _create_invalid_data_error(self) -> RunError:
        return RunError(f"the store at {self.endpoint} holds data that no host of this job wrote")

    def poll_hosts(self) -> Failure | bool:
        """Return another host's failure if there is one, else whether a host waits to join."""
        return self._call_with_timeout(self._exchange_heartbeats)

    def _exchange_heartbeats(self) -> Failure | bool:
        store = self._attempt_store
        store.add(f"beats/{self.host_index}", 1)
        if self.host_index == 0:
            self._root_store.add("alive", 1)
        if store.check(["failure"]):
            return _FAILURE_ADAPTER.validate_json(store.get("failure"))
        peer_index = (self.host_index + 1) % self.host_count  # each host monitors the next
        heartbeat_count = store.add(f"beats/{peer_index}", 0)
        if heartbeat_count > self._peer_heartbeat_count:
            self._peer_heartbeat_count = heartbeat_count
            self._peer_heartbeat_time = time.monotonic()
        elif time.monotonic() - self._peer_heartbeat_time > self.host_timeout:
            peer_name = store.get(f"names/{peer_index}").decode()
            message = f"host {peer_name} has sent no heartbeat for {self.host_timeout:g} s"
            return Failure("host", message)
        return self._handler.num_nodes_waiting() > 0

    def agree_on_failure(self, failure: Failure) -> Failure:
        """Report `failure`, and return the first that any host has reported in this attempt."""
        if self._handler is None:
            return failure

        def report_failure() -> Failure:
            first_report = self._attempt_store.compare_set("failure", "", json.dumps(failure))
            return _FAILURE_ADAPTER.validate_json(first_report)

        return self._call_with_timeout(report_failure)

    def close(self) -> None:
        """Leave the job. The first host keeps its store up until the others have left too."""
        self._cleanup.close()
        if self._handler is None or self._attempt_store is None:
            return

        def leave_job() -> None:
            self._attempt_store.add("left", 1)
            if self.endpoint.listener:
                self._handler.shutdown()
                while self._attempt_store.add("left", 0) < self.host_count:
                    time.sleep(0.1)

        with contextlib.suppress(rendezvous.RendezvousError, RunError):
            self._call_with_timeout(leave_job)
