"""The FLOPs that training requires, which MFU counts. A frozen weight needs no weight gradient."""

from collections.abc import Callable

from shardwright.architectures.model_config import ModelConfig
from shardwright.layout.flops import count_attention_flops, count_causal_pairs
from shardwright.layout.matrices import describe_embedding, list_block_matrices
from shardwright.layout.rules import replace_unchecked
from shardwright.settings.schema import Settings


class ModelFlops:
    """Counts forward, the input gradients that a trained weight needs, and weight gradients."""

    def __init__(self, config: ModelConfig, settings: Settings) -> None:
        settings = replace_unchecked(settings, "parallel", tp=1, ep=1)
        experts_per_token = config.experts.top_k if config.experts else 1
        has_backward = describe_embedding(config, settings, head=False).is_trained
        self._flops_per_token = 0.0
        self._flops_per_pair = dict.fromkeys(config.sliding_windows, 0.0)  # by attention window
        for layer, window in enumerate(config.sliding_windows):
            matrices = list_block_matrices(config, settings, layer)
            has_backward = has_backward or any(matrix.is_trained for matrix in matrices)
            for matrix in matrices:
                weight_count = matrix.in_features * matrix.out_features
                if matrix.expert_count:
                    weight_count *= experts_per_token
                matmul_count = 1 + int(has_backward) + int(matrix.is_trained)
                self._flops_per_token += 2 * weight_count * matmul_count
            pair_flops = count_attention_flops(config, 1)
            self._flops_per_pair[window] += pair_flops if has_backward else pair_flops / 3
        head = describe_embedding(config, settings, head=True)
        matmul_count = 3 if head.is_trained else 2
        self._flops_per_token += 2 * head.in_features * head.out_features * matmul_count

    def count_batch(self, token_count: int, count_pairs: Callable[[int], int]) -> float:
        """Return the FLOPs of a batch of `token_count` tokens.

        `count_pairs(window)` returns the number of unmasked (query, key) pairs in one layer.
        """
        attention_flops = sum(
            flops * count_pairs(window) for window, flops in self._flops_per_pair.items()
        )
        return token_count * self._flops_per_token + attention_flops

    def count_sequence(self, length: int) -> float:
        """Return the FLOPs of one document of `length` tokens."""
        return self.count_batch(length, lambda window: count_causal_pairs(length, window))
