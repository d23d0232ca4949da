"""Linear layers, norms, embeddings and the MLP."""

import functools
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from shardwright.architectures.model_config import ModelConfig
from shardwright.kernels import linear, weight_gradients
from shardwright.kernels.embedding import EmbeddingFunction
from shardwright.kernels.output_head import OutputHead
from shardwright.model.parallel_hooks import ParallelHooks
from shardwright.runtime.device import copy_to_device
from shardwright.runtime.handles import create_handle

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": functools.partial(F.gelu, approximate="tanh"),
}


class Linear(nn.Module):
    """A linear layer with optional LoRA, whose weight gradient goes through `gradient_queue`."""

    def __init__(self, in_features: int, out_features: int, bias: bool = False) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(out_features, in_features))
        self.bias = nn.Parameter(torch.empty(out_features)) if bias else None
        self.kernel: type[torch.autograd.Function] = linear.LinearFunction
        self.handle = create_handle(self)
        self.gradient_queue = weight_gradients.WeightGradientQueue()  # replaced by the model's
        # Whether a collective follows in backward, which the weight gradient can then overlap.
        self.precedes_collective = False
        self.lora_A: Linear | None = None
        self.lora_B: Linear | None = None
        self.lora_scale = 0.0

    def forward(self, x: Tensor, reduce_output: Callable[[Tensor], Tensor] | None = None) -> Tensor:
        """`reduce_output` sums partial outputs over ranks. It precedes the bias, added once."""
        y = self.kernel.apply(x, self.weight, self.handle)
        if self.lora_A is not None and self.lora_B is not None:
            y = y + self.lora_B(self.lora_A(x) * self.lora_scale)
        y = y if reduce_output is None else reduce_output(y)
        return y if self.bias is None else y + self.bias


class Norm(nn.Module):
    """Normalization over `size` features. `kind` is `rms`, `rms+1` or `layer`."""

    def __init__(self, size: int, kind: str, eps: float) -> None:
        super().__init__()
        self.size, self.kind, self.eps = size, kind, eps
        self.weight = nn.Parameter(torch.empty(size))
        self.bias = nn.Parameter(torch.empty(size)) if kind == "layer" else None
        self.all_reduce: Callable[[Tensor], Tensor] | None = None  # set if `size` is sharded

    def forward(self, x: Tensor) -> Tensor:
        if self.all_reduce is not None:
            mean_square = self.all_reduce(x.float().square().sum(-1, keepdim=True)) / self.size
            return (x * (mean_square + self.eps).rsqrt() * self.weight).to(x.dtype)
        if self.kind == "layer":
            return F.layer_norm(x, (self.size,), self.weight, self.bias, self.eps)
        if self.kind == "rms+1":
            weight = 1 + self.weight.float()
            return F.rms_norm(x.float(), (self.size,), weight, self.eps).to(x.dtype)
        return F.rms_norm(x, (self.size,), self.weight, self.eps)


class MLP(nn.Module):
    """A feed-forward layer, gated or not. `hooks.tp` gathers and scatters its tokens."""

    def __init__(self, config: ModelConfig, intermediate_size: int, hooks: ParallelHooks) -> None:
        super().__init__()
        self.hooks = hooks
        self.activation = ACTIVATIONS[config.activation]
        hidden_size, bias, is_gated = config.hidden_size, config.mlp_bias, config.has_gated_mlp
        self.gate_proj = Linear(hidden_size, intermediate_size, bias) if is_gated else None
        self.up_proj = Linear(hidden_size, intermediate_size, bias)
        self.down_proj = Linear(intermediate_size, hidden_size, bias)

    def forward(self, x: Tensor) -> Tensor:
        x = self.hooks.tp.gather_tokens(x)
        up = self.up_proj(x)
        if self.gate_proj is None:
            intermediate = self.activation(up)
        else:
            intermediate = self.activation(self.gate_proj(x)) * up
        return self.down_proj(intermediate, self.hooks.tp.scatter_tokens)


class Embedding(nn.Module):
    """A [rows, hidden size] matrix: an embedding, the output head, or both if they are tied."""

    def __init__(
        self, row_count: int, hidden_size: int, pad_id: int | None = None, logit_cap: float = 0
    ) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(row_count, hidden_size))
        self.pad_id = pad_id
        self.head = OutputHead(logit_cap)
        # If `weight` is frozen, the rows of added tokens are a separate, trainable parameter.
        self.added: nn.Parameter | None = None
        self.added_ids: tuple[int, ...] = ()

    def forward(
        self, x: Tensor, targets: Tensor | None = None, scale: Tensor | float | None = None
    ) -> Tensor:
        """Embed the ids `x` [T], or with `targets` [T] apply the head to `x` [T, hidden size].

        The head returns the fused loss times `scale`, or the log-probabilities if `scale` is None.
        """
        first_token_id = self.head.first_token_id
        rows = None if self.added is None else self._write_added_rows(self.added)
        if targets is not None and scale is not None:
            return self.head(x, self.weight, targets, scale, rows)
        if targets is not None:
            return self.head.compute_log_probs(x, self.weight, targets, rows)
        pad_id = None if self.pad_id is None else self.pad_id - first_token_id
        return EmbeddingFunction.apply(x - first_token_id, self.weight, pad_id, *(rows or ()))

    def _write_added_rows(self, added: Tensor) -> weight_gradients.TrainableRows:
        """Write the rows of `added` that are in this vocabulary shard into the gathered weight."""
        table_indices = torch.tensor(self.added_ids) - self.head.first_token_id
        is_local = (table_indices >= 0) & (table_indices < len(self.weight))
        added_indices = is_local.nonzero()[:, 0]
        indices = torch.stack([added_indices, table_indices[added_indices]])
        rows = weight_gradients.TrainableRows(added, *copy_to_device(indices, added.device))
        rows.write_into(self.weight)
        return rows
