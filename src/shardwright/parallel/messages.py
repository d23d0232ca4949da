"""Control messages between ranks: plain data, signed with the job's key if it has one.

Gloo and NCCL authenticate nothing, so bytes from them are never unpickled without a signature.
"""

import contextlib
import hmac
import io
import pickle
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from shardwright.errors import RunError
from shardwright.parallel.plain_data import decode_value, encode_value
from shardwright.runtime import torch_compat

_SIGNATURE_SIZE = 32


@dataclass(frozen=True)
class MessageCodec:
    """Converts plain data to and from bytes. With a `key`, a bad signature raises `RunError`."""

    key: bytes | None = field(default=None, repr=False)  # None if the job has no secret

    def encode(self, value: object) -> bytes:
        return self._sign_payload(encode_value(value))

    def decode(self, message: bytes) -> Any:
        return decode_value(self._verify_signature(message))

    def guard_object_collectives(self) -> contextlib.AbstractContextManager[Any]:
        """Protect the object collectives that PyTorch or a user's code calls in this process.

        With a key they exchange signed pickles, and without one they exchange plain data.
        """
        dumps, loads = (pickle.dumps, pickle.loads) if self.key else (encode_value, decode_value)

        def create_pickler(file: io.BytesIO) -> SimpleNamespace:
            return SimpleNamespace(dump=lambda value: file.write(self._sign_payload(dumps(value))))

        def create_unpickler(file: io.BytesIO) -> SimpleNamespace:
            return SimpleNamespace(load=lambda: loads(self._verify_signature(file.read())))

        return torch_compat.override_object_serialization(create_pickler, create_unpickler)

    def _sign_payload(self, payload: bytes) -> bytes:
        return hmac.digest(self.key, payload, "sha256") + payload if self.key else payload

    def _verify_signature(self, message: bytes) -> bytes:
        if not self.key:
            return message
        payload = message[_SIGNATURE_SIZE:]
        if not hmac.compare_digest(message, self._sign_payload(payload)):
            raise RunError("a message from another rank is not signed with this job's secret")
        return payload


def all_gather_bytes(
    message: bytes, group: dist.ProcessGroup | None, device: torch.device
) -> list[bytes]:
    """Return every rank's `message`. `device` is used only if `group` is an NCCL group."""
    device, group_size = _select_device(group, device), dist.get_world_size(group)
    sizes = torch.empty(group_size, 1, dtype=torch.int64, device=device)
    dist.all_gather(list(sizes), torch.tensor([len(message)], device=device), group)
    lengths = sizes.flatten().tolist()
    padded = _to_tensor(message.ljust(max(lengths), b"\0"), device)
    received = padded.new_empty(group_size, len(padded))
    dist.all_gather(list(received), padded, group)
    rows = received.cpu().numpy()
    return [row[:length].tobytes() for row, length in zip(rows, lengths, strict=True)]


def broadcast_bytes(message: bytes, group: dist.ProcessGroup | None, device: torch.device) -> bytes:
    """Return the `message` of the first rank of `group`."""
    device = _select_device(group, device)
    size = torch.tensor([len(message)], device=device)
    dist.broadcast(size, group=group, group_src=0)
    buffer = _to_tensor(message if dist.get_rank(group) == 0 else bytes(int(size)), device)
    dist.broadcast(buffer, group=group, group_src=0)
    return buffer.cpu().numpy().tobytes()


def _select_device(group: dist.ProcessGroup | None, device: torch.device) -> torch.device:
    return device if "nccl" in dist.get_backend(group) else torch.device("cpu")


def _to_tensor(message: bytes, device: torch.device) -> Tensor:
    return torch.frombuffer(bytearray(message), dtype=torch.uint8).to(device)
