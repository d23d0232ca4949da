"""Serving and connecting to a job's TCP store, over TLS with the job's secret as the shared key."""

import contextlib
import hmac
import logging
import os
import socket
import time
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch.distributed as dist

from shardwright import files
from shardwright.environment import override_environment
from shardwright.errors import InputError
from shardwright.launch.endpoint import Endpoint, is_loopback
from shardwright.launch.job_secret import PSK_VARIABLE, has_user_tls, read_secret
from shardwright.runtime import torch_compat

log = logging.getLogger(__name__)
_RETRY_SECONDS = 0.5


def serve_store(
    host: str, listener: socket.socket, secret: str | None, **options: Any
) -> dist.TCPStore:
    """Start a store on `listener`, which the caller still has to close."""
    files.raise_open_file_limit()
    port = listener.getsockname()[1]
    descriptor = os.dup(listener.fileno())
    with _configure_tls(secret):
        return dist.TCPStore(host, port, is_master=True, master_listen_fd=descriptor, **options)


def connect_to_store(endpoint: Endpoint, secret: str | None, **options: Any) -> dist.TCPStore:
    with _configure_tls(secret):
        return dist.TCPStore(endpoint.host, endpoint.port, **options)


def connect_with_secret_file(
    endpoint: Endpoint, secret_path: Path | None, host_timeout: float, **options: Any
) -> tuple[dist.TCPStore, str | None]:
    """Connect to a running store, and return it with the secret that it has accepted."""
    deadline = time.monotonic() + get_secret_timeout(host_timeout).total_seconds()
    while True:
        try:
            secret = read_secret(secret_path) if secret_path else None
            return connect_to_store(endpoint, secret, **options), secret
        except (OSError, dist.DistStoreError) as error:
            if isinstance(error, dist.DistStoreError) and "TLS" not in str(error):
                raise
            if time.monotonic() > deadline:
                raise create_secret_error(endpoint, str(error)) from None
        time.sleep(_RETRY_SECONDS)


def get_secret_timeout(host_timeout: float) -> timedelta:
    """Return how long to wait for the secret file. NFS caches a directory for 60 s by default."""
    return timedelta(seconds=3 * host_timeout)


def create_secret_error(endpoint: Endpoint, cause: str) -> InputError:
    return InputError(
        f"the hosts differ in run.dir, checkpoint.url or {PSK_VARIABLE}, or do not share that "
        f"storage: authentication with the job at {endpoint} failed: {cause}"
    )


def derive_key(secret: str, purpose: str) -> str:
    return hmac.digest(secret.encode(), purpose.encode(), "sha256").hex()


def warn_if_unauthenticated(endpoint: Endpoint, secret: str | None) -> None:
    if not (secret or has_user_tls() or is_loopback(endpoint.host)):
        log.warning(
            f"This job writes no checkpoints, so its hosts have no shared secret, and {endpoint} "
            f"accepts any client. To authenticate them, give all hosts the same {PSK_VARIABLE}."
        )


def _configure_tls(secret: str | None) -> contextlib.AbstractContextManager[None]:
    if secret is None or not torch_compat.SUPPORTS_STORE_TLS:
        return contextlib.nullcontext()
    return override_environment({PSK_VARIABLE: derive_key(secret, "store")})
