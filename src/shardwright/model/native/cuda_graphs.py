"""A micro-batch's forward and backward as one CUDA graph, for launch-bound models.

A graph needs its tensors at fixed addresses, but gathered weights move. It therefore runs on a
static copy of the model, into which the weights are copied.
"""

import copy
from collections.abc import Callable

import torch
from torch import Tensor

from shardwright.kernels import attention, weight_gradients
from shardwright.model.batch import TokenBatch
from shardwright.model.native.decoder import Decoder
from shardwright.runtime import torch_compat
from shardwright.runtime.device import capture_cuda_graph

_INPUT_NAMES = ("tokens", "targets", "positions", "scale")


class GraphedForward:
    """Replaces a dense model's `forward`. Like the fused loss, it accumulates the gradients."""

    def __init__(self, model: Decoder, static_model: Decoder) -> None:
        """`static_model` is a copy of `model` on the meta device. The first call allocates it."""
        self.model, self.static_model = model, static_model
        self._static_parameters: list[Tensor] = []
        self._graph: tuple[TokenBatch, Callable[[], Tensor]] | None = None

    def _allocate_static_model(self, template: Tensor) -> None:
        self.static_model.to(template.dtype).to_empty(device=template.device)
        self._static_parameters = list(self.static_model.parameters())
        for parameter in self._static_parameters:
            parameter.grad_dtype = torch.float32

    def __call__(self, x: Tensor, batch: TokenBatch) -> Tensor:
        if not torch.is_grad_enabled():
            self._graph = None  # validation may need its memory
            self.static_model.zero_grad()
            return Decoder.forward(self.model, x, batch)
        weights = list(self.model.parameters())
        if not self._static_parameters:
            self._allocate_static_model(weights[0])
        torch_compat.copy_tensors(self._static_parameters, weights)
        if self._graph is None or self._graph[0].token_mask.shape != batch.token_mask.shape:
            self._graph = None  # frees its memory before the next capture
            self._graph = self._capture_graph(batch)
        static_batch, replay = self._graph
        for name in _INPUT_NAMES:
            getattr(static_batch, name).copy_(getattr(batch, name))
        for window, mask in batch.attention_masks.items():
            static_batch.attention_masks[window].spans.copy_(mask.spans)
        loss = replay()
        trained_weights = [weight for weight in weights if weight.requires_grad]
        is_first = any(weight.grad is None for weight in trained_weights)
        if is_first:
            for weight in trained_weights:
                weight.grad = torch.empty_like(weight, dtype=torch.float32)
        accumulators = [weight_gradients.get_accumulator(weight) for weight in trained_weights]
        accumulate = torch_compat.copy_tensors if is_first else torch_compat.add_tensors
        accumulate(accumulators, self.get_gradients())
        return loss.clone().requires_grad_()  # its backward makes FSDP2 reduce the gradients

    def get_gradients(self) -> list[Tensor]:
        """Return the gradients of the last micro-batch."""
        return [
            parameter.grad for parameter in self._static_parameters if parameter.grad is not None
        ]

    def _capture_graph(self, template: TokenBatch) -> tuple[TokenBatch, Callable[[], Tensor]]:
        static_batch = copy.copy(template)
        vars(static_batch).update({name: getattr(template, name).clone() for name in _INPUT_NAMES})
        static_batch.attention_masks = {
            window: attention.create_static_mask(mask)
            for window, mask in template.attention_masks.items()
        }

        def run_forward_backward() -> Tensor:
            self.static_model.zero_grad()
            loss = self.static_model(static_batch.tokens, static_batch)
            loss.backward()
            return loss.detach()

        return static_batch, capture_cuda_graph(run_forward_backward, template.tokens.device)
