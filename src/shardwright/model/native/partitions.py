"""How tensor and expert parallelism divide the decoder.

A tp rank has some attention heads, some of the MLP's intermediate size and some of the vocabulary,
and passes all tokens through them. Between those it has the whole hidden size of some tokens.
"""

from collections.abc import Iterator

from torch import Tensor, nn

from shardwright.architectures.model_config import ModelConfig
from shardwright.layout.partition import compute_shard_range, select_kv_heads
from shardwright.model.layers import MLP, Linear, Norm
from shardwright.model.native.attention import Attention, LatentAttention
from shardwright.model.native.decoder import Decoder
from shardwright.model.native.experts import RoutedExperts
from shardwright.model.parallel_hooks import TensorParallelHooks
from shardwright.model.spec import Partition

_MATMUL_ALIGNMENTS = (64, 16, 1)
_VOCABULARY = Partition("tp", 0, alignments=_MATMUL_ALIGNMENTS)

_Partitions = Iterator[tuple[Tensor | None, Partition]]


def list_partitions(model: Decoder, tp_size: int) -> dict[str, Partition]:
    """Return the partition of each parameter of `model` that has one, by name."""
    by_parameter: dict[Tensor | None, Partition] = {
        embedding.weight: _VOCABULARY for embedding in model.vocabulary_embeddings
    }
    for module in model.modules():
        by_parameter.update(_partition_module(module, model.config, tp_size))
    return {
        name: by_parameter[parameter]
        for name, parameter in model.named_parameters()
        if parameter in by_parameter
    }


def _partition_module(module: nn.Module, config: ModelConfig, tp_size: int) -> _Partitions:
    if isinstance(module, Attention):
        yield from _partition_attention(module, config, tp_size)
    elif isinstance(module, LatentAttention):
        yield from _partition_outputs(module.query_projection, config.head_dim)
        yield from _partition_outputs(module.kv_b_proj, module.non_rotary_dim + config.v_dim)
        yield from _partition_inputs(module.o_proj, config.v_dim)
    elif isinstance(module, MLP):
        for projection in filter(None, (module.gate_proj, module.up_proj)):
            yield from _partition_outputs(projection, 1, _MATMUL_ALIGNMENTS)
        yield from _partition_inputs(module.down_proj, 1, _MATMUL_ALIGNMENTS)
    elif isinstance(module, RoutedExperts):
        for projection in (module.gate_proj, module.up_proj, module.down_proj):
            yield projection.weight, Partition("ep", 0)


def _partition_attention(module: Attention, config: ModelConfig, tp_size: int) -> _Partitions:
    by_head = Partition("tp", 0, config.head_dim)
    yield from _partition_outputs(module.q_proj, config.head_dim)
    yield from _partition_inputs(module.o_proj, config.head_dim)
    if config.qk_norm == "all":
        yield module.q_norm.weight, by_head
    if config.kv_head_count % tp_size == 0:  # otherwise every rank has all KV heads
        yield from _partition_outputs(module.k_proj, config.head_dim)
        yield from _partition_outputs(module.v_proj, config.head_dim)
        if config.qk_norm == "all":
            yield module.k_norm.weight, by_head


def _partition_outputs(
    projection: Linear, granularity: int, alignments: tuple[int, ...] = (1,)
) -> _Partitions:
    partition = Partition("tp", 0, granularity, alignments)
    yield projection.weight, partition
    yield projection.bias, partition
    if projection.lora_B is not None:
        yield projection.lora_B.weight, partition


def _partition_inputs(
    projection: Linear, granularity: int, alignments: tuple[int, ...] = (1,)
) -> _Partitions:
    partition = Partition("tp", 1, granularity, alignments)
    yield projection.weight, partition
    if projection.lora_A is not None:
        yield projection.lora_A.weight, partition


def configure_tensor_parallelism(
    model: Decoder, partitions: dict[str, Partition], tp: TensorParallelHooks
) -> None:
    """Set up the layers whose computation changes when their parameters are partitioned."""
    config = model.config
    for name, module in model.named_modules():
        partition = partitions.get(f"{name}.weight")
        is_partitioned = partition is not None and partition.group == "tp"
        if isinstance(module, Linear):
            module.precedes_collective = is_partitioned
        elif isinstance(module, Norm) and is_partitioned:
            module.all_reduce = tp.all_reduce
        elif isinstance(module, Attention) and config.kv_head_count % tp.size:
            query_heads = compute_shard_range(config.head_count, tp.size, tp.rank)
            module.kv_head_indices = select_kv_heads(
                query_heads, config.head_count // config.kv_head_count
            )
    ranges = [
        _VOCABULARY.compute_range(config.vocab_size, tp.size, rank) for rank in range(tp.size)
    ]
    for embedding in model.vocabulary_embeddings:
        embedding.head.first_token_id = ranges[tp.rank].start
        embedding.head.max_shard_rows = max(map(len, ranges))
        embedding.head.merge_log_sums = tp.merge_log_sums
