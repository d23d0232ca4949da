"""FLOP counts of forward and backward when every weight is trained, and the loss's chunk count."""

import math

from shardwright.architectures.model_config import ModelConfig

# The maximum number of logits that the fused loss holds at a time, by device type.
MAX_LOGITS_PER_CHUNK = {"cpu": 1 << 25, "cuda": 1 << 30}
_MIN_TOKENS_PER_CHUNK = 256


def count_loss_chunks(
    token_count: int, vocab_size: int, device_type: str, is_compiled: bool
) -> int:
    """Return the number of chunks in which the fused loss processes `token_count` tokens."""
    max_logits = MAX_LOGITS_PER_CHUNK[device_type]
    if not is_compiled:
        max_logits //= 4  # The eager softmax makes fp32 copies of the logits.
    return math.ceil(token_count / max(max_logits // vocab_size, _MIN_TOKENS_PER_CHUNK))


def _count_active_weights(config: ModelConfig, layer: int) -> int:
    return config.count_dense_weights(layer) + config.count_expert_weights(layer, active_only=True)


def count_attention_flops(config: ModelConfig, pair_count: float) -> float:
    """Return the FLOPs of forward and backward over `pair_count` unmasked (query, key) pairs."""
    return 6 * config.head_count * (config.head_dim + config.v_dim) * pair_count


def count_causal_pairs(length: int, window: int) -> int:
    """Return the unmasked (query, key) pairs of one document. A `window` of 0 is unlimited."""
    span = min(window or length, length)
    return span * (span + 1) // 2 + span * (length - span)


def count_flops_by_segment(config: ModelConfig, length: int) -> list[float]:
    """Return the FLOPs of the embedding, each layer and the head, for one document of `length`."""
    segment_flops = [0.0]
    for layer, window in enumerate(config.sliding_windows):
        matmul_flops = 6 * length * _count_active_weights(config, layer)
        attention_flops = count_attention_flops(config, count_causal_pairs(length, window))
        segment_flops.append(matmul_flops + attention_flops)
    segment_flops.append(6 * length * config.vocab_size * config.hidden_size)
    return segment_flops


def count_sequence_flops(config: ModelConfig, length: int) -> float:
    """Return the FLOPs of the whole model for one document of `length` tokens."""
    return sum(count_flops_by_segment(config, length))
