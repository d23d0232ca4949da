"""Staging of offloaded or bf16 state, which an update needs in fp32 on the device."""

import contextlib
from collections.abc import Iterator, Sequence

import torch
import xxhash
from torch import Tensor


def round_stochastically(x: Tensor, seed: int) -> Tensor:
    """Round fp32 to bf16 randomly, so that updates below bf16's precision still accumulate."""
    generator = torch.Generator(x.device).manual_seed(seed)
    noise = torch.empty(x.shape, dtype=torch.int32, device=x.device)
    noise.random_(1 << 16, generator=generator)
    return noise.add_(x.view(torch.int32)).bitwise_and_(-1 << 16).view(torch.float32).bfloat16()


class StagingArea:
    """Copies state to `device` in fp32, and writes it back. `seed` is for stochastic rounding."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.seed = device, 0
        stream_count = 3 if device.type == "cuda" else 0
        self._streams = [torch.cuda.Stream(device) for _ in range(stream_count)]

    def load_tensor(self, tensor: Tensor) -> Tensor:
        return tensor.to(self.device, non_blocking=True).float()

    @contextlib.contextmanager
    def modify_tensors(
        self, tensors: Sequence[Tensor], key: object = None
    ) -> Iterator[list[Tensor]]:
        """Yield `tensors` in fp32 on the device. Any that are copies are written back at exit.

        Rounding depends only on `key` and `seed`, so replicas and a resumed run round identically.
        """
        copies = list(map(self.load_tensor, tensors))
        yield copies
        for index, (tensor, copy) in enumerate(zip(tensors, copies, strict=True)):
            if tensor.dtype == torch.bfloat16:
                seed = xxhash.xxh3_64_intdigest(repr((key, index)).encode(), self.seed)
                tensor.copy_(round_stochastically(copy, seed), non_blocking=True)
            elif copy is not tensor:
                tensor.copy_(copy, non_blocking=True)

    @contextlib.contextmanager
    def use_stream(self, index: int) -> Iterator[None]:
        """On a GPU, select a stream by `index`, so one upload overlaps another's download."""
        if not self._streams:
            yield
            return
        stream = self._streams[index % len(self._streams)]
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            yield

    def synchronize(self) -> None:
        """Wait until all write-backs are complete."""
        if self._streams:
            torch.cuda.synchronize(self.device)
