"""The secret of a job on several hosts, which they exchange through their shared storage."""

import contextlib
import os
import re
import secrets
from collections.abc import Iterator
from pathlib import Path

from shardwright import files
from shardwright.checkpoint.run_directory import RunDirectory
from shardwright.data.errors import redact_urls
from shardwright.errors import InputError
from shardwright.settings.schema import Settings

PSK_VARIABLE = "TORCH_TCPSTORE_TLS_PSK"
_TLS_VARIABLES = (PSK_VARIABLE, "TORCH_TCPSTORE_TLS_PSK_FILE", "TORCH_TCPSTORE_TLS_CERT")
_FILE_NAME = ".job-secret"


def has_user_tls() -> bool:
    """Return whether the user has set a TLS key or certificate, which replaces the secret."""
    return any(map(os.getenv, _TLS_VARIABLES))


def get_secret_path(task: str, settings: Settings) -> Path | None:
    """Return None if the job needs no secret file, or if its hosts need not share storage.

    Each host decides this alone, so no peer can make it accept an unauthenticated connection.
    """
    if has_user_tls() or task != "train" or not settings.saves:
        return None
    run_directory = RunDirectory.from_settings(settings)
    if run_directory.checkpoint_url:
        return run_directory.checkpoints.path / _FILE_NAME
    return run_directory.path / _FILE_NAME


@contextlib.contextmanager
def create_secret(path: Path | None) -> Iterator[str | None]:
    """Write a new secret to `path`, and delete it on exit. Without a path there is no secret."""
    if path is None:
        yield None
        return
    secret = secrets.token_hex(32)
    try:
        if not files.is_remote(path):
            path.unlink(missing_ok=True)  # from a job that was killed
            path.touch(0o600, exist_ok=False)
        path.write_text(secret)
    except Exception as error:  # each storage library has errors of its own
        raise InputError(redact_urls(f"cannot write the job's secret to {path}: {error}")) from None
    try:
        yield secret
    finally:
        with contextlib.suppress(Exception):
            path.unlink()


def read_secret(path: Path) -> str:
    """Return the secret in `path`. Raises OSError if it does not hold one."""
    try:
        secret = path.read_text()
    except Exception as error:  # each storage library has errors of its own
        raise OSError(redact_urls(f"cannot read {path}: {error}")) from None
    if not re.fullmatch("[0-9a-f]{64}", secret):
        raise OSError(redact_urls(f"{path} does not hold a secret"))
    return secret
