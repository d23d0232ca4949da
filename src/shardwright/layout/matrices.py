"""The weight matrices that one rank multiplies by, and which of them are trained."""

import fnmatch
import math
from typing import Literal, NamedTuple

from shardwright.architectures.model_config import ModelConfig
from shardwright.settings.schema import Settings

_NEWTON_SCHULZ_STEPS = 5


class WeightMatrix(NamedTuple):
    """One rank's tensor-parallel slice of a weight matrix."""

    in_features: int
    out_features: int
    is_trained: bool
    has_gathered_input: bool = True  # whether it processes the tokens of all tensor-parallel ranks
    expert_count: int = 0  # the local experts that each have such a matrix; 0 if it is dense
    supports_fp8: bool = False
    muon_flops: float = 0  # to orthogonalize the unsplit matrix, for the experts of all ranks


class _ProjectionGroup(NamedTuple):
    """Projections of one module that read the same input, and so can be fused."""

    module: str
    in_features: int
    out_features: dict[str, int]  # by projection name
    tp_split: Literal["in", "out", "none"]  # the dimension that tensor parallelism splits
    expert_count: int = 0


def matches_pattern(name: str, pattern: str) -> bool:
    """Return whether `pattern` matches consecutive components of the dotted `name`.

    Examples of patterns are `q_proj`, `layers.3` and `layers.*.mlp`.
    """
    return fnmatch.fnmatchcase(f".{name}.", f"*.{pattern.removeprefix('model.').strip('.')}.*")


def _is_frozen(settings: Settings, name: str) -> bool:
    return any(matches_pattern(f"{name}.weight", pattern) for pattern in settings.model.freeze)


def is_lora_target(settings: Settings, name: str) -> bool:
    """Return whether the projection `name` gets a LoRA adapter."""
    is_selected = any(matches_pattern(name, pattern) for pattern in settings.lora.targets or ["*"])
    return bool(settings.lora.rank) and is_selected and not _is_frozen(settings, name)


def describe_embedding(config: ModelConfig, settings: Settings, head: bool) -> WeightMatrix:
    """Return the output head if `head`, or else the embedding with any learned position rows."""
    name = "lm_head" if head and not config.has_tied_embeddings else "embed_tokens"
    row_count = math.ceil(config.vocab_size / settings.parallel.tp)
    if not head and config.rope is None:
        row_count += config.context_length
    is_trained = not (settings.lora.rank or _is_frozen(settings, name))
    return WeightMatrix(config.hidden_size, row_count, is_trained)


def list_block_matrices(
    config: ModelConfig, settings: Settings, layer: int, fused: bool = False
) -> list[WeightMatrix]:
    """Return the matrices of `layer`, including those of LoRA adapters.

    If `fused`, the projections that read the same input are one matrix.
    """
    parallel, lora_rank = settings.parallel, settings.lora.rank
    groups = _list_attention_projections(config, parallel.tp)
    groups += _list_mlp_projections(config, layer, parallel.tp, parallel.ep)
    matrices = []
    for group in groups:
        has_gathered_input = group.tp_split != "none"
        projections = {"": sum(group.out_features.values())} if fused else group.out_features
        for projection, out_features in projections.items():
            name = f"layers.{layer}.{group.module}.{projection}"
            muon_flops = _count_muon_flops(
                group.in_features * (parallel.tp if group.tp_split == "in" else 1),
                out_features * (parallel.tp if group.tp_split == "out" else 1),
            )
            matrix = WeightMatrix(
                group.in_features,
                out_features,
                is_trained=not (lora_rank or _is_frozen(settings, name)),
                has_gathered_input=has_gathered_input,
                expert_count=group.expert_count,
                supports_fp8=not group.expert_count,
                muon_flops=muon_flops * (group.expert_count * parallel.ep or 1),
            )
            matrices.append(matrix)
            supports_lora = not group.expert_count and projection != "router"
            if lora_rank and supports_lora and is_lora_target(settings, name):
                for sizes in ((group.in_features, lora_rank), (lora_rank, out_features)):
                    matrices.append(
                        WeightMatrix(*sizes, is_trained=True, has_gathered_input=has_gathered_input)
                    )
    return matrices


def _count_muon_flops(row_count: int, column_count: int) -> int:
    short_side, long_side = sorted((row_count, column_count))
    return _NEWTON_SCHULZ_STEPS * (4 * long_side + 2 * short_side) * short_side**2


def _list_attention_projections(config: ModelConfig, tp: int) -> list[_ProjectionGroup]:
    hidden_size = config.hidden_size
    head_count = math.ceil(config.head_count / tp)
    query_size = head_count * config.head_dim
    output = _ProjectionGroup("self_attn", head_count * config.v_dim, {"o_proj": hidden_size}, "in")
    if latent := config.latent:
        down_sizes = {"kv_a_proj_with_mqa": latent.kv_rank + latent.rotary_dim}
        if latent.q_rank:
            down_sizes["q_a_proj"] = latent.q_rank
        query_sizes = {"q_b_proj" if latent.q_rank else "q_proj": query_size}
        kv_size = head_count * (config.head_dim - latent.rotary_dim + latent.v_dim)
        return [
            _ProjectionGroup("self_attn", hidden_size, down_sizes, "none"),
            _ProjectionGroup("self_attn", latent.q_rank or hidden_size, query_sizes, "out"),
            _ProjectionGroup("self_attn", latent.kv_rank, {"kv_b_proj": kv_size}, "out"),
            output,
        ]
    kv_head_count = config.kv_head_count
    if kv_head_count % tp == 0:  # Otherwise every rank holds all KV heads.
        kv_head_count //= tp
    kv_size = kv_head_count * config.head_dim
    qkv_sizes = {"q_proj": query_size, "k_proj": kv_size, "v_proj": kv_size}
    return [_ProjectionGroup("self_attn", hidden_size, qkv_sizes, "out"), output]


def _list_mlp_projections(
    config: ModelConfig, layer: int, tp: int, ep: int
) -> list[_ProjectionGroup]:
    hidden_size = config.hidden_size
    down_sizes = {"down_proj": hidden_size}
    moe = config.get_layer_experts(layer)
    groups = []
    dense_size = math.ceil((moe.shared_intermediate_size if moe else config.intermediate_size) / tp)
    if dense_size:
        module = "mlp.shared_experts" if moe else "mlp"
        up_sizes = {"up_proj": dense_size}
        if config.has_gated_mlp:
            up_sizes["gate_proj"] = dense_size
        groups += [
            _ProjectionGroup(module, hidden_size, up_sizes, "out"),
            _ProjectionGroup(module, dense_size, down_sizes, "in"),
        ]
    if moe:
        local_count = moe.expert_count // ep
        up_sizes = {"gate_proj": moe.intermediate_size, "up_proj": moe.intermediate_size}
        groups += [
            _ProjectionGroup("mlp", hidden_size, {"router": moe.expert_count}, "none"),
            _ProjectionGroup("mlp.experts", hidden_size, up_sizes, "none", local_count),
            _ProjectionGroup("mlp.experts", moe.intermediate_size, down_sizes, "none", local_count),
        ]
    return groups
