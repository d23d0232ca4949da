"""The network address of a job's rendezvous, and the role of this process in the job."""

import contextlib
import errno
import ipaddress
import os
import socket
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from shardwright.errors import InputError

_BACKLOG = 4096
_MAX_PORT = 65535


class NetworkInterface(NamedTuple):
    address: str  # IPv4
    name: str


@dataclass
class Endpoint:
    """The address of a job's store. Only the first host has a `listener` on it."""

    host: str
    port: int
    listener: socket.socket | None = None

    def __str__(self) -> str:
        return f"{self.host}:{self.port}"

    @property
    def is_local(self) -> bool:
        return is_loopback(self.host)

    def find_local_interface(self) -> NetworkInterface:
        """Return the interface by which the other hosts can reach this one.

        It is the interface that routes to the endpoint, unless that is loopback for a host name
        that the other hosts resolve differently.
        """
        import psutil

        with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as route_probe:
            route_probe.connect((self.host, self.port))  # sends nothing
            source_address = route_probe.getsockname()[0]
        interfaces = [
            NetworkInterface(entry.address, name)
            for name, entries in psutil.net_if_addrs().items()
            for entry in entries
            if entry.family == socket.AF_INET
            and ipaddress.ip_address(entry.address).is_loopback == self.is_local
        ]
        if not interfaces:
            raise InputError(f"cluster.address: this host has no IPv4 interface to reach {self}")
        for interface in interfaces:
            if interface.address == source_address:
                return interface
        return interfaces[0]


@dataclass(frozen=True)
class SupervisorStore:
    """The first host's store, as the ranks of one attempt use it."""

    host: str
    port: int
    prefix: str
    secret: str | None = field(repr=False)


def is_loopback(host: str) -> bool:
    return host in ("localhost", "::1") or host.startswith("127.")


def create_listener(host: str, port: int) -> socket.socket:
    """Listen on the interface that has the address `host`. Raises OSError if none has it."""
    candidates = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
    for family, _, _, _, socket_address in sorted(candidates):  # IPv4 first
        # A host often maps its own name to loopback, and the others resolve it to another address.
        if is_loopback(str(socket_address[0])) and not is_loopback(host):
            return listen_on_all_interfaces(port)
        try:
            return socket.create_server(socket_address, family=family, backlog=_BACKLOG)
        except OSError as error:
            if error.errno != errno.EADDRNOTAVAIL:
                raise
    raise OSError(errno.EADDRNOTAVAIL, f"no interface of this host has the address {host}")


def listen_on_all_interfaces(port: int) -> socket.socket:
    has_ipv6 = socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if has_ipv6 else socket.AF_INET
    return socket.create_server(
        ("", port), family=family, backlog=_BACKLOG, dualstack_ipv6=has_ipv6
    )


def has_external_launcher() -> bool:
    """Return whether another launcher, such as `torchrun`, has started this process as a rank."""
    return {"RANK", "WORLD_SIZE", "MASTER_ADDR"} <= os.environ.keys()


def get_process_rank() -> int:
    """Return the rank that an external launcher has given this process, or 0 without one."""
    return int(os.environ["RANK"]) if has_external_launcher() else 0


def is_leader(endpoint: Endpoint | None) -> bool:
    """Return whether this is the job's first host, or rank 0 under an external launcher."""
    if endpoint:
        return endpoint.listener is not None
    return get_process_rank() == 0


def configure_gloo_interface() -> None:
    """Select an interface for Gloo if its default, the host name's address, is loopback."""
    with contextlib.suppress(OSError, InputError):
        endpoint = Endpoint(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
        if socket.gethostbyname(socket.gethostname()).startswith("127."):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", endpoint.find_local_interface().name)


@contextlib.contextmanager
def open_endpoint(address: str) -> Iterator[Endpoint]:
    """Parse `address` as HOST:PORT, and try to listen on it. The first host is the one that can."""
    host, _, port = address.rpartition(":")
    if not (host and port.isdecimal() and 0 < int(port) <= _MAX_PORT):
        raise InputError(f"cluster.address = {address!r}: it should be HOST:PORT")
    endpoint = Endpoint(host, int(port))
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):
            endpoint.listener = stack.enter_context(create_listener(host, endpoint.port))
        yield endpoint
