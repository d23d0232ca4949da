"""Selecting the parallel hooks of a layout."""

from shardwright.architectures.model_config import ModelConfig
from shardwright.layout.partition import compute_shard_range, select_kv_heads
from shardwright.model.parallel_hooks import ParallelHooks
from shardwright.parallel.context import RingAttention, UlyssesAttention
from shardwright.parallel.expert import AllToAllDispatch
from shardwright.parallel.mesh import Mesh
from shardwright.parallel.tensor import AsyncSequenceParallelHooks, SequenceParallelHooks
from shardwright.settings.schema import ParallelSettings


def create_parallel_hooks(
    config: ModelConfig, parallel: ParallelSettings, mesh: Mesh
) -> ParallelHooks:
    """Return the hooks by which one model's layers communicate over `mesh`."""
    hooks = ParallelHooks()
    hooks.ep = AllToAllDispatch(mesh)
    if mesh.tp.size() > 1:
        hook_class = (
            AsyncSequenceParallelHooks if parallel.tp_overlap == "both" else SequenceParallelHooks
        )
        hooks.tp = hook_class(mesh.tp, hooks.gradient_queue)
    if mesh.cp.size() > 1 and parallel.cp_method == "ring":
        hooks.cp = RingAttention(mesh.cp)
    elif mesh.cp.size() > 1:
        query_heads = compute_shard_range(config.head_count, mesh.tp.size(), mesh.tp.rank())
        kv_heads = select_kv_heads(query_heads, config.head_count // config.kv_head_count)
        hooks.cp = UlyssesAttention(mesh.cp, len(query_heads), len(kv_heads))
    return hooks
