"""Classification of the exceptions that PyTorch, Gloo and NCCL raise in a rank."""

import re
from collections.abc import Iterator

_DEVICE_FAULT = re.compile(
    r"\bECC\b|\bXid\b|uncorrectable|NVIDIA driver"
    r"|CUDA.*(launch failure|unknown error|unavailable|not yet initialized)"
)
# Gloo and the nccl2 backend raise a plain RuntimeError, which only its text identifies.
_BACKEND_ERROR = re.compile(
    r"gloo/[\w/]+\.(cc|h)\b|Gloo connectFullMesh"
    r"|NCCL (error|Last Error|Async Error|operation|communicator|[A-Z]\w+ failed)"
)
_PEER_SYMPTOM = re.compile(
    r"(?i)timed out|timeout|connection (was likely )?(closed|reset|refused)|broken pipe"
    r"|closed by|socket (unexpectedly )?closed|failed to (connect|recv|send)|(read|write) error"
    r"|unreachable|no route to host|remote process exited|ncclRemoteError|was aborted"
    r"|got (async event|completion)|NCCL operation failed"
)
_RESOURCE_ADVICE = (
    (
        re.compile(r"(?is)(/dev/shm|shared memory).*(no space left|cannot allocate memory)"),
        "/dev/shm has no space for NCCL's buffers: enlarge it (in Docker, with --shm-size), or "
        "set recovery.snapshot_every = 0",
    ),
    (
        re.compile(r"(?i)out of memory|failed to CUDA \w*alloc"),
        "NCCL ran out of GPU memory: lower train.micro_batch, or lower cluster.memory_gib so that "
        "the planner leaves more free",
    ),
)


def is_device_fault(error: BaseException) -> bool:
    return any(
        isinstance(cause, RuntimeError) and _DEVICE_FAULT.search(str(cause))
        for cause in _iterate_causes(error)
    )


def is_lost_peer(error: BaseException) -> bool:
    """Return whether a communication backend reports that a peer has exited or timed out."""
    return any(map(_PEER_SYMPTOM.search, _get_backend_messages(error)))


def describe_exhausted_resource(error: BaseException) -> str | None:
    """Return advice if a communication backend lacks memory, which a restart would not change."""
    for message in _get_backend_messages(error):
        for pattern, advice in _RESOURCE_ADVICE:
            if pattern.search(message):
                return f"{message.strip()}\n{advice}."
    return None


def _get_backend_messages(error: BaseException) -> list[str]:
    from torch.distributed import DistError

    return [
        str(cause)
        for cause in _iterate_causes(error)
        if isinstance(cause, DistError)
        or (isinstance(cause, RuntimeError) and _BACKEND_ERROR.search(str(cause)))
    ]


def _iterate_causes(error: BaseException | None) -> Iterator[BaseException]:
    """Yield `error` and its explicit causes: pipeline stages wrap the errors that they catch."""
    while error is not None:
        yield error
        error = error.__cause__
