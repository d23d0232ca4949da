"""Transforms that change the decoder's speed and memory use: FP8, recompute and compilation."""

import functools
import logging
from collections.abc import Callable
from typing import Any

import torch
from torch.utils.checkpoint import (
    CheckpointPolicy,
    checkpoint,
    create_selective_checkpoint_contexts,
)

from shardwright import files
from shardwright.kernels import fp8
from shardwright.layout.rules import V_SCHEDULES, count_recomputed_layers
from shardwright.model.layers import Linear
from shardwright.model.native.decoder import Decoder, DecoderBlock
from shardwright.model.native.experts import RoutedExperts
from shardwright.runtime import torch_compat
from shardwright.settings.schema import Settings

# Recomputation could resolve a near tie differently, so the routing decision is always saved.
_ROUTING_OPERATORS = ("aten::topk",)
_EXPENSIVE_OPERATORS = (
    *_ROUTING_OPERATORS,
    "aten::mm",
    torch_compat.SCALED_MATMUL,
    torch_compat.TRACED_REDUCE_SCATTER,
    "shardwright::attention",
    "shardwright::ring_attention",
    "shardwright::reduce_scatter",
    "shardwright::all_to_all",
)


def transform_decoder(model: Decoder, settings: Settings) -> None:
    """Apply `train.recompute`, `train.compile` and FP8 precision to `model`, in place."""
    train = settings.train
    is_compiled = train.compile == "on"
    static_forwards = _create_static_forwards(model, settings)
    recomputed_count = count_recomputed_layers(settings, len(model.blocks))
    for index, block in enumerate(model.blocks.values()):
        is_recomputed = train.recompute != "none" and index < recomputed_count
        block.static_forward = static_forwards[is_recomputed]
        for experts in (module for module in block.modules() if isinstance(module, RoutedExperts)):
            experts.is_fused = settings.moe.kernel == "triton" and train.precision != "fp32"
            if is_compiled:
                experts.compile_kernels()
            if is_recomputed and train.recompute == "full":
                experts.forward = _wrap_with_recompute(experts.forward, ())  # type: ignore[method-assign]
    if is_compiled:
        for head in (embedding.head for embedding in model.vocabulary_embeddings):
            head.compute_log_sums = torch.compile(head.compute_log_sums, dynamic=False)
            head.write_logit_gradients = torch.compile(head.write_logit_gradients, dynamic=False)
            head.is_compiled = True
    if train.precision == "fp8":
        for name, module in model.named_modules():
            is_base_layer = isinstance(module, Linear) and ".lora_" not in name
            if is_base_layer and all(size % 16 == 0 for size in module.weight.shape):
                module.kernel = fp8.Fp8LinearFunction


def _create_static_forwards(model: Decoder, settings: Settings) -> dict[bool, Callable[..., Any]]:
    """Return the function for `DecoderBlock.static_forward`, by whether the block is recomputed.

    Each takes the block as an argument, so all layers share one graph, without the FSDP hooks.
    """
    train = settings.train
    saved_operators: tuple[str, ...] = ()
    if train.recompute == "selective":
        saved_operators = _EXPENSIVE_OPERATORS
    elif model.config.experts:
        saved_operators = _ROUTING_OPERATORS
    forwards: dict[bool, Callable[..., Any]] = {
        False: DecoderBlock.compute_static_part,
        True: _wrap_with_recompute(DecoderBlock.compute_static_part, saved_operators),
    }
    if train.compile != "on":
        return forwards
    torch_compat.raise_recompile_limit(256)
    torch_compat.skip_vector_isa_checks()
    torch_compat.set_elementwise_recompute(settings.parallel.zero == 3)
    # These packages have the backward formulas of our operators, which the cache key omits.
    source_hash = files.compute_source_hash("kernels", "parallel", "runtime")
    cache_tag = files.compute_digest([source_hash, saved_operators, train.precision])
    torch_compat.enable_autograd_cache(cache_tag)
    options = _get_compiler_options(settings)
    return {
        is_recomputed: torch.compile(forward, fullgraph=True, dynamic=False, options=options)
        for is_recomputed, forward in forwards.items()
    }


def _get_compiler_options(settings: Settings) -> dict[str, Any]:
    parallel = settings.parallel
    options: dict[str, Any] = {}
    if parallel.tp > 1 or (parallel.pp > 1 and parallel.schedule in V_SCHEDULES):
        # Deferred weight gradients read their inputs after the compiler considers them dead.
        options |= {"allow_buffer_reuse": False, "inplace_buffers": False}
    if parallel.tp > 1 and parallel.tp_overlap == "both":
        options |= torch_compat.ASYNC_TP_OPTIONS
    # Ranks with uneven shards must issue their collectives in the same order.
    if parallel.tp > 1 or parallel.cp > 1:
        options |= {"reorder_for_peak_memory": False}
    return options


def _wrap_with_recompute(
    function: Callable[..., Any], saved_operators: tuple[str, ...]
) -> Callable[..., Any]:
    """Save only the inputs and the results of `saved_operators`, and recompute the rest."""

    def select_policy(
        _context: object, operator: Any, *args: object, **kwargs: object
    ) -> CheckpointPolicy:
        is_saved = operator.name().partition(".")[0] in saved_operators
        return CheckpointPolicy.MUST_SAVE if is_saved else CheckpointPolicy.PREFER_RECOMPUTE

    options: dict[str, Any] = {"use_reentrant": False}
    if saved_operators:
        # Silences a warning about in-place operators, which a block does not use.
        logging.getLogger("torch._higher_order_ops.wrap").setLevel(logging.ERROR)
        options["context_fn"] = functools.partial(
            create_selective_checkpoint_contexts, select_policy
        )
        options |= torch_compat.SELECTIVE_CHECKPOINT_OPTIONS

    def call_with_recompute(*args: object) -> Any:
        return checkpoint(function, *args, **options)

    return call_with_recompute
