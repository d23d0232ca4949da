"""The behaviour of a training framework, as far as the cost model depends on it."""

from dataclasses import dataclass


@dataclass(frozen=True)
class FrameworkProfile:
    """The defaults describe Shardwright. Other profiles validate the model on published runs."""

    gradient_bytes: int = 4
    # Per parameter, of a sharded copy in the compute precision, which ZeRO-3 may keep.
    shard_bytes: int = 0
    # The attention kernel's speed relative to Shardwright's; 0 if it materializes the scores.
    attention_speed: float = 1.0
    launch_factor: float = 1.0  # the host's time for a block, relative to Shardwright's
    uses_sequence_parallelism: bool = True
    saves_gathered_inputs: bool = True  # If false, backward gathers them again.
    accumulates_in_matmul: bool = True  # If false, a separate pass accumulates weight gradients.
    fuses_projections: bool = False  # Q, K and V are one matmul, and so are gate and up.
    materializes_logits: bool = False
    splits_by_layer_count: bool = False  # Stages have equal layer counts, ignoring the head's cost.
    uses_fsdp: bool = True  # Weights and gradients are copied to and from their shards.
    # The transfers that overlap compute: "dp", "dp-pp" (dp within a pipeline), "tp-backward",
    # "tp" and "cp".
    overlapped_transfers: frozenset[str] = frozenset({"dp", "tp-backward", "cp"})


SHARDWRIGHT_PROFILE = FrameworkProfile()
