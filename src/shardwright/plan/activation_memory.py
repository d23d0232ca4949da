"""The tensor sizes of one micro-batch on one rank, and the memory of its activations."""

import math
from typing import NamedTuple

from shardwright.architectures.model_config import ModelConfig
from shardwright.layout.flops import count_loss_chunks
from shardwright.layout.rules import (
    compute_micro_batch_shape,
    compute_padded_length,
    get_element_bytes,
)
from shardwright.plan.framework_profile import FrameworkProfile
from shardwright.plan.machines import ClusterModel
from shardwright.settings.schema import Settings


class ActivationSizes(NamedTuple):
    """The element count of one tensor of each kind in a block."""

    residual: float
    queries_and_keys: float
    attention: float  # queries, keys, values and the attention output together
    intermediate: float  # of the dense MLP, or of the shared experts
    routed: float  # the rows that are dispatched to experts
    routed_intermediate: float
    gathered_widths: list[int]  # the feature counts of the inputs that tensor parallelism gathers


class ActivationMemoryModel:
    """Estimates the activation memory of one micro-batch under the layout in `settings`."""

    def __init__(
        self,
        config: ModelConfig,
        settings: Settings,
        cluster: ClusterModel,
        framework: FrameworkProfile,
    ) -> None:
        self.config = config
        self.settings = settings
        self.cluster = cluster
        self.framework = framework
        self.parallel = settings.parallel
        self.element_bytes = get_element_bytes(settings)
        self.is_eager = settings.train.compile != "on"
        self.has_dropout = bool(settings.model.dropout)
        self.norm_count = 2 * (int(config.has_input_norms) + int(config.has_output_norms))

        tp = self.parallel.tp
        _, row_count = compute_micro_batch_shape(settings)
        self.sequence_length = compute_padded_length(settings)
        # Projections process `token_count` tokens, and the operators between them the local ones.
        self.token_count = row_count * self.sequence_length // self.parallel.cp
        self.local_token_count = self.token_count
        if framework.uses_sequence_parallelism:
            self.local_token_count //= tp
        self.head_count = math.ceil(config.head_count / tp)
        if config.kv_head_count % tp:
            self.kv_head_count = self.head_count
        else:
            self.kv_head_count = config.kv_head_count // tp

    def compute_activation_sizes(self, layer: int) -> ActivationSizes:
        config = self.config
        moe = config.get_layer_experts(layer)
        dense_size = moe.shared_intermediate_size if moe else config.intermediate_size
        head_rows = self.token_count * (self.head_count + self.kv_head_count)
        routed_rows = self.local_token_count * moe.top_k if moe else 0
        if latent := config.latent:
            query_width = latent.q_rank or config.hidden_size
            gathered_widths = [query_width + latent.kv_rank + latent.rotary_dim]
        else:
            gathered_widths = [config.hidden_size]
        if dense_size:
            gathered_widths.append(config.hidden_size)
        return ActivationSizes(
            residual=self.local_token_count * config.hidden_size,
            queries_and_keys=head_rows * config.head_dim,
            attention=head_rows * (config.head_dim + config.v_dim),
            intermediate=self.token_count * dense_size / self.parallel.tp,
            routed=routed_rows * config.hidden_size,
            routed_intermediate=routed_rows * moe.intermediate_size if moe else 0,
            gathered_widths=gathered_widths,
        )

    def estimate_block_memory(self, layer: int, recompute: str) -> tuple[float, float]:
        """Return the bytes saved for backward, and the peak bytes that backward adds to them."""
        config = self.config
        sizes = self.compute_activation_sizes(layer)
        up_projection_count = 2 if config.has_gated_mlp else 1
        if self.framework.saves_gathered_inputs:
            inputs = sum(sizes.gathered_widths) * self.token_count
        else:
            inputs = sum(sizes.gathered_widths) * self.local_token_count
        experts = sizes.routed + (5 if self.is_eager else 3) * sizes.routed_intermediate
        norms = self.norm_count * sizes.residual
        mlp = (up_projection_count + 1) * sizes.intermediate

        # The elements that are saved without recompute, and with selective recompute.
        total = norms + inputs + sizes.attention + mlp + experts
        dropout_masks = sizes.residual * 2 / self.element_bytes if self.has_dropout else 0
        total += dropout_masks + (sizes.queries_and_keys if config.qk_norm else 0)
        up_outputs = up_projection_count * sizes.intermediate
        selective = 3 * sizes.residual + sizes.attention + up_outputs + experts
        if self.is_eager:
            # Eager mode also saves the activation function's output. On a CPU, RMSNorm consists
            # of several operators and saves its output before the weight is applied.
            activation_output = sizes.intermediate if config.has_gated_mlp else 0
            has_composite_norm = self.cluster.device_type == "cpu" and config.norm != "layer"
            total += activation_output + (norms if has_composite_norm else 0)
            if self.parallel.tp > 1:
                selective += len(sizes.gathered_widths) * self.token_count * config.hidden_size
        elif self.settings.train.precision == "fp8":  # Projections save their inputs in FP8.
            total -= (inputs + sizes.intermediate) / 2
        if not self.framework.attention_speed:
            # Unfused attention saves the softmax output, and dropout's mask and output.
            selective = total
            score_count = self.head_count * self.token_count * self.sequence_length
            total += score_count * (2.5 if self.has_dropout else 1)

        full = sizes.residual * (2 if sizes.routed else 1)
        saved = {"none": total, "selective": selective, "full": full}[recompute]
        gradients = up_projection_count * (sizes.intermediate + sizes.routed_intermediate)
        gradients += 2 * (sizes.routed + sizes.residual)
        return self.element_bytes * saved, self.element_bytes * (total - saved + gradients)

    def count_logit_chunks(self, vocab_size: int) -> int:
        if self.framework.materializes_logits:
            return 1
        device_type = self.cluster.device_type
        return count_loss_chunks(self.token_count, vocab_size, device_type, not self.is_eager)

    def estimate_head_memory(self, vocab_size: int) -> tuple[float, float]:
        """Return the bytes saved for backward, and the temporary bytes of one chunk of logits."""
        logit_count = self.token_count * vocab_size / self.count_logit_chunks(vocab_size)
        bytes_per_logit = self.element_bytes
        if self.is_eager:  # The eager loss makes fp32 copies.
            bytes_per_logit += 4 if self.element_bytes == 4 else 8
        saved_rows = self.local_token_count + self.token_count
        saved_bytes = saved_rows * self.config.hidden_size * self.element_bytes
        return saved_bytes, logit_count * bytes_per_logit
