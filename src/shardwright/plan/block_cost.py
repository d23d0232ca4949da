"""The cost of one micro-batch on one rank, in a block, in the embedding and in the head."""

from collections.abc import Iterable
from typing import NamedTuple

from shardwright.layout.flops import count_attention_flops, count_causal_pairs
from shardwright.layout.matrices import WeightMatrix, describe_embedding, list_block_matrices
from shardwright.plan.activation_memory import ActivationMemoryModel, ActivationSizes

# The leading fields of `Cost`, in order.
TIME_PARTS = ("matmul", "attention", "elementwise", "launch", "recompute", "tp", "cp", "ep")

# A memory pass reads or writes one tensor. These are the passes in the forward of a norm, of the
# rotary embedding and of a gated activation: compiled, or eager by device type.
_MEMORY_PASSES = {"compiled": (2, 2, 3), "cuda": (2, 14, 5), "cpu": (12, 17, 9)}
_TANH_PASSES = 10  # The time of tanh on a CPU equals this many passes.
_LOSS_PASSES = 17  # of the eager loss, over the logits in fp32
# The operators that the host launches in a block's forward, and the additional ones for experts.
_COMPILED_OPERATOR_COUNT = 24
_EAGER_OPERATOR_COUNT = 48
_EXPERT_OPERATOR_COUNT = 60
_BACKWARD_FACTOR = 1.5  # backward relative to forward, in both passes and operators
# The host time that eager selective recompute adds to a forward by intercepting its operators.
_SELECTIVE_DISPATCH_FACTOR = 2.5
_CPU_SOFTMAX_HEAD_DIM = 20  # CPU attention's softmax costs as much as this much head dimension.
_CPU_TILE_OPERATOR_COUNT = 15  # the operators in one tile of CPU attention
# The FLOPs that take as long as one query's masked exponentials, in each step of ring attention.
_CPU_MASKED_QUERY_FLOPS = 165e3
# Under ZeRO-3, `runtime.memory` makes the allocator map new pages for blocks of this size or more.
_MMAP_THRESHOLD_BYTES = 4 << 20


class Cost(NamedTuple):
    """The time, parameters and memory of a segment of the model. Every field is additive."""

    # Seconds of forward and backward, which add up to `seconds`.
    matmul: float = 0
    attention: float = 0
    elementwise: float = 0
    launch: float = 0
    recompute: float = 0
    tp: float = 0
    cp: float = 0
    ep: float = 0
    # Subsets of `seconds`.
    forward_seconds: float = 0
    weight_gradient_seconds: float = 0
    # The parameters that the rank computes with.
    dense_parameters: float = 0
    expert_parameters: float = 0
    trained_dense_parameters: float = 0
    trained_expert_parameters: float = 0
    embedding_parameters: float = (
        0  # those of the embedding and head; backward does not gather them
    )
    unit_count: float = 0  # sharding units, which are gathered and reduced one at a time
    muon_flops: float = 0  # to orthogonalize the unsplit matrices
    mapped_bytes: float = 0  # newly mapped pages, if the heap returns freed memory to the system
    activation_bytes: float = 0  # saved for backward
    scratch_bytes: float = 0  # allocated only while the segment runs

    @property
    def seconds(self) -> float:
        return sum(self[: len(TIME_PARTS)])

    @property
    def parameters(self) -> float:
        return self.dense_parameters + self.expert_parameters

    @property
    def trained_parameters(self) -> float:
        return self.trained_dense_parameters + self.trained_expert_parameters


def sum_costs(weighted_costs: Iterable[tuple[int, Cost]]) -> Cost:
    """Return the sum of `count * cost` over the `(count, cost)` pairs."""
    rows = [
        cost if count == 1 else [count * value for value in cost]
        for count, cost in weighted_costs
        if count
    ]
    return Cost(*map(sum, zip(*rows, strict=True)))


def compute_embedding_weight_cost(matrix: WeightMatrix) -> Cost:
    """Return the cost of the weights of an embedding or head, without any compute."""
    weight_count = matrix.in_features * matrix.out_features
    return Cost(
        dense_parameters=weight_count,
        trained_dense_parameters=weight_count if matrix.is_trained else 0,
        embedding_parameters=weight_count,
        unit_count=1,
        # The buffers are those of a block, but the weights are gathered only once.
        mapped_bytes=4.5 * _estimate_mapped_bytes(4 * weight_count),
    )


def _estimate_mapped_bytes(byte_count: float) -> float:
    """Return the expected newly mapped bytes of an allocation of `byte_count`.

    Near the threshold, a free block in the heap often serves the allocation instead.
    """
    return max(0, byte_count - _MMAP_THRESHOLD_BYTES**2 / max(byte_count, 1))


class MicroBatchCostModel(ActivationMemoryModel):
    """Estimates the forward and backward of one micro-batch. Times are in seconds."""

    def estimate_block(self, layer: int, recompute: str) -> Cost:
        config, cluster, parallel = self.config, self.cluster, self.parallel
        sizes = self.compute_activation_sizes(layer)
        matmuls = self._estimate_matmuls(
            list_block_matrices(config, self.settings, layer, self.framework.fuses_projections)
        )
        attention_forward, attention_backward = self._estimate_attention(
            config.sliding_windows[layer]
        )
        dense_operator_count, operator_count = self._count_operators(layer)
        elementwise = self._estimate_elementwise(sizes)
        elementwise += cluster.min_kernel_seconds * operator_count / 2

        tp_forward = tp_backward = cp_forward = cp_backward = ep_seconds = 0.0
        if parallel.tp > 1:
            gathers_again = not self.framework.saves_gathered_inputs or recompute == "selective"
            tp_forward, tp_backward = self._estimate_tp_transfers(
                sizes.gathered_widths, matmuls, gathers_again
            )
        if parallel.cp > 1:
            cp_forward, cp_backward = self._estimate_cp_transfers(
                attention_forward, attention_backward
            )
        if config.get_layer_experts(layer):  # Each direction has a dispatch and a combine.
            group = cluster.network.locate_group(parallel, parallel.ep)
            routed_bytes = sizes.routed * self.element_bytes
            ep_seconds = 2 * cluster.network.estimate_all_to_all(group, routed_bytes)

        forward = matmuls.forward_seconds + attention_forward + elementwise
        forward = forward + tp_forward + cp_forward + ep_seconds
        backward = matmuls.matmul - matmuls.forward_seconds + attention_backward
        backward += _BACKWARD_FACTOR * elementwise
        backward += tp_backward + cp_backward + ep_seconds
        selective = elementwise if self.framework.attention_speed else attention_forward
        recompute_seconds = {"none": 0, "selective": selective, "full": forward}[recompute]

        host_forward, host_backward = self._estimate_launches(
            dense_operator_count, operator_count, recompute
        )
        if cluster.device_type == "cuda":
            # The host runs ahead of the GPU, so it adds time only where it is the slower.
            host_forward = max(0, host_forward - forward)
            host_backward = max(0, host_backward - backward - recompute_seconds)
        activation_bytes, scratch_bytes = self.estimate_block_memory(layer, recompute)
        intermediate_bytes = (sizes.intermediate + sizes.routed_intermediate) * self.element_bytes
        return matmuls._replace(
            attention=attention_forward + attention_backward,
            elementwise=(1 + _BACKWARD_FACTOR) * elementwise,
            launch=host_forward + host_backward,
            recompute=recompute_seconds,
            tp=tp_forward + tp_backward,
            cp=cp_forward + cp_backward,
            ep=2 * ep_seconds,
            forward_seconds=forward + host_forward,
            unit_count=2 if sizes.routed else 1,
            mapped_bytes=matmuls.mapped_bytes + 8 * _estimate_mapped_bytes(intermediate_bytes),
            activation_bytes=activation_bytes,
            scratch_bytes=scratch_bytes,
        )

    def estimate_embedding(self) -> Cost:
        matrix = describe_embedding(self.config, self.settings, head=False)
        tp_seconds = self._estimate_tp_gather(self.config.hidden_size)
        elementwise = self._estimate_memory_pass(4 * self.token_count * matrix.in_features)
        return compute_embedding_weight_cost(matrix)._replace(
            elementwise=3 * elementwise,
            tp=2 * tp_seconds,
            forward_seconds=elementwise + tp_seconds,
        )

    def estimate_head(self) -> Cost:
        """Return the head's cost. The fused loss of `kernels.output_head` runs in forward."""
        matrix = describe_embedding(self.config, self.settings, head=True)
        vocab_size = matrix.out_features
        tp_seconds = self._estimate_tp_gather(self.config.hidden_size)
        chunk_count = self.count_logit_chunks(vocab_size)
        matmul = self.cluster.estimate_matmul(
            self.token_count / chunk_count, vocab_size, matrix.in_features, self.element_bytes
        )
        matmul *= chunk_count * (3 if matrix.is_trained else 2)
        pass_count = _LOSS_PASSES * 4 / self.element_bytes if self.is_eager else 3
        elementwise = self._estimate_memory_pass(self.token_count * vocab_size * pass_count)
        forward = matmul + elementwise
        if self.framework.materializes_logits:  # An unfused loss has an ordinary backward.
            forward /= 3
        activation_bytes, scratch_bytes = self.estimate_head_memory(vocab_size)
        logit_mapped_bytes = chunk_count * _estimate_mapped_bytes(scratch_bytes / 2)
        weights = compute_embedding_weight_cost(matrix)
        return weights._replace(
            matmul=matmul,
            elementwise=elementwise,
            tp=2 * tp_seconds,
            forward_seconds=forward + tp_seconds,
            mapped_bytes=weights.mapped_bytes + logit_mapped_bytes * (3 if self.is_eager else 1),
            activation_bytes=activation_bytes,
            scratch_bytes=scratch_bytes,
        )

    def _estimate_memory_pass(self, element_count: float) -> float:
        bandwidth = self.cluster.cache_bandwidth or self.cluster.memory_bandwidth
        return element_count * self.element_bytes / bandwidth

    def _estimate_exposed_transfer(
        self, transfer_seconds: float, compute_seconds: float, kind: str
    ) -> float:
        """Return the time that a transfer adds, overlapping it if the framework does for `kind`."""
        if kind not in self.framework.overlapped_transfers:
            compute_seconds = 0
        return self.cluster.estimate_exposed_transfer(transfer_seconds, compute_seconds)

    def _estimate_tp_gather(self, width: int) -> float:
        network = self.cluster.network
        group = network.locate_group(self.parallel, self.parallel.tp)
        return network.estimate_all_gather(group, self.token_count * width * self.element_bytes)

    def _estimate_matmuls(self, matrices: Iterable[WeightMatrix]) -> Cost:
        cluster, element_bytes = self.cluster, self.element_bytes
        forward = input_gradients = weight_gradients = muon_flops = mapped_bytes = 0.0
        parameters = {"dense": 0.0, "expert": 0.0}
        trained_parameters = {"dense": 0.0, "expert": 0.0}
        for matrix in matrices:
            in_features, out_features = matrix.in_features, matrix.out_features
            kind = "expert" if matrix.expert_count else "dense"
            matrix_count = matrix.expert_count or 1
            weight_count = matrix_count * in_features * out_features
            is_fp8 = self.settings.train.precision == "fp8" and matrix.supports_fp8
            row_count = self.token_count if matrix.has_gathered_input else self.local_token_count
            if matrix.expert_count and self.config.experts:
                # Experts run as one grouped matmul, and routing is assumed to be balanced.
                row_count = self.local_token_count * self.config.experts.top_k

            # A grouped matmul also reads the weights of all experts after the first.
            extra_reads = self._estimate_memory_pass(weight_count - weight_count / matrix_count)
            extra_reads *= cluster.packing_fraction
            forward += extra_reads + cluster.estimate_matmul(
                row_count, out_features, in_features, element_bytes, is_fp8
            )
            input_gradients += extra_reads + cluster.estimate_matmul(
                row_count, in_features, out_features, element_bytes, is_fp8
            )
            parameters[kind] += weight_count
            # The weights are gathered twice, and their gradient is allocated once.
            mapped_bytes += 3 * _estimate_mapped_bytes(weight_count * element_bytes)
            if matrix.is_trained:
                gradient_rows = matrix_count * out_features
                weight_gradients += cluster.estimate_matmul(
                    gradient_rows, in_features, row_count / matrix_count, element_bytes, is_fp8
                )
                weight_gradients += self._estimate_accumulation(
                    weight_count, is_fusable=not (matrix.expert_count or is_fp8)
                )
                trained_parameters[kind] += weight_count
                muon_flops += matrix.muon_flops
            if is_fp8:  # Both operands and the gradient are scaled, cast and transposed.
                weight_passes = 2.5 * weight_count
                forward += self._estimate_memory_pass(2 * row_count * in_features + weight_passes)
                input_gradients += self._estimate_memory_pass(
                    3 * row_count * out_features + weight_passes
                )
        # Each sharding unit also has flat communication buffers.
        mapped_bytes += 3.5 * sum(
            _estimate_mapped_bytes(count * element_bytes) for count in parameters.values()
        )
        return Cost(
            matmul=forward + input_gradients + weight_gradients,
            forward_seconds=forward,
            weight_gradient_seconds=weight_gradients,
            dense_parameters=parameters["dense"],
            expert_parameters=parameters["expert"],
            trained_dense_parameters=trained_parameters["dense"],
            trained_expert_parameters=trained_parameters["expert"],
            muon_flops=muon_flops,
            mapped_bytes=mapped_bytes,
        )

    def _estimate_accumulation(self, weight_count: int, is_fusable: bool) -> float:
        """Return the time to read and write a gradient sum, in the matmul or in a separate pass."""
        cluster = self.cluster
        sum_bytes = 2 * self.framework.gradient_bytes
        if is_fusable and self.framework.accumulates_in_matmul:
            return weight_count * sum_bytes / cluster.memory_bandwidth * cluster.packing_fraction
        return weight_count * (sum_bytes + self.element_bytes) / cluster.memory_bandwidth

    def _estimate_attention(self, window: int) -> tuple[float, float]:
        """Return the times of forward and of backward."""
        config, cluster, length = self.config, self.cluster, self.sequence_length
        query_count = self.head_count * self.token_count
        if not self.framework.attention_speed:  # Unfused attention materializes the scores.
            matmuls = 2 * cluster.estimate_matmul(
                query_count, length, config.head_dim, self.element_bytes
            )
            pass_count = 5.5 if self.has_dropout else 3
            softmax = self._estimate_memory_pass(query_count * length * pass_count)
            return matmuls + softmax, 2 * matmuls + softmax

        is_cpu = cluster.device_type == "cpu"
        tile_size = 64 if is_cpu else 128  # Tiles on the diagonal are computed in full.
        keys_per_query = count_causal_pairs(length, window) / length + tile_size / 2
        # A small head has as much softmax work as a large one, but less matmul work.
        if is_cpu:
            efficiency = cluster.attention_efficiency * config.head_dim
            efficiency /= config.head_dim + _CPU_SOFTMAX_HEAD_DIM
        else:
            efficiency = cluster.attention_efficiency * self.framework.attention_speed
            efficiency *= min(1, (config.head_dim + 16) / 144)
            if self.element_bytes == 4 or cluster.device == "v100":
                efficiency /= 4  # These have no FlashAttention kernel.
        flops = count_attention_flops(config, query_count * keys_per_query / config.head_count)
        seconds = flops / (cluster.matmul_flops * efficiency)
        if is_cpu:
            seconds += length / tile_size * _CPU_TILE_OPERATOR_COUNT * cluster.launch_seconds
            if self.parallel.cp > 1 and self.parallel.cp_method == "ring":
                masked_flops = self.parallel.cp * query_count * _CPU_MASKED_QUERY_FLOPS
                seconds += masked_flops / cluster.matmul_flops
        return seconds * 2 / 7, seconds * 5 / 7

    def _estimate_cp_transfers(
        self, attention_forward: float, attention_backward: float
    ) -> tuple[float, float]:
        """Return the time that context parallelism adds to attention's forward and backward."""
        config, network = self.config, self.cluster.network
        tp, cp = self.parallel.tp, self.parallel.cp
        memory_bandwidth = self.cluster.memory_bandwidth
        bytes_per_head = self.token_count * (config.head_dim + config.v_dim) * self.element_bytes
        if self.parallel.cp_method == "ulysses":
            byte_count = bytes_per_head * (self.head_count + max(self.kv_head_count, cp))
            group = network.locate_group(self.parallel, cp, stride=tp)
            seconds = 4 * network.estimate_all_to_all(group, byte_count / 4)
            seconds += 4 * byte_count / memory_bandwidth
            return seconds, seconds

        kv_bytes = bytes_per_head * self.kv_head_count
        kv_send = network.estimate_send(tp * cp, kv_bytes)
        gradient_send = network.estimate_send(tp * cp, kv_bytes * 4 / self.element_bytes)  # in fp32
        merge = cp * self.token_count * self.head_count * config.v_dim * 16 / memory_bandwidth
        overlap_fraction = (cp - 1) / cp
        forward = self._estimate_exposed_transfer(
            (cp - 1) * kv_send, attention_forward * overlap_fraction, "cp"
        )
        backward = self._estimate_exposed_transfer(
            (cp - 1) * (kv_send + gradient_send), attention_backward * overlap_fraction, "cp"
        )
        return forward + merge, backward + gradient_send + merge

    def _estimate_tp_transfers(
        self, input_widths: list[int], matmuls: Cost, gathers_again: bool
    ) -> tuple[float, float]:
        """Return the time that tensor parallelism adds to forward and to backward.

        Each of `input_widths` is a gathered input, and has one reduced output. With
        `gathers_again`, backward repeats the gathers of the inputs.
        """
        inputs = sum(map(self._estimate_tp_gather, input_widths))
        outputs = len(input_widths) * self._estimate_tp_gather(self.config.hidden_size)
        repeated_inputs = inputs if gathers_again else 0
        weight_gradients = matmuls.weight_gradient_seconds
        overlaps_all = "tp" in self.framework.overlapped_transfers
        forward = inputs + outputs
        if overlaps_all or self.parallel.tp_overlap == "both":
            # Each chunk of a matmul waits for a chunk of the transfer, so the first is exposed.
            overlapped_compute = matmuls.forward_seconds * (1 - 1 / self.parallel.tp)
            forward = self.cluster.estimate_exposed_transfer(forward, overlapped_compute)
        if overlaps_all:
            exposed = self._estimate_exposed_transfer(repeated_inputs, weight_gradients, "tp")
            return forward, forward + exposed
        if self.framework.uses_sequence_parallelism:
            overlappable, blocking = inputs + repeated_inputs, outputs
        else:
            overlappable, blocking = 2 * inputs, 0
        exposed = self._estimate_exposed_transfer(overlappable, weight_gradients, "tp-backward")
        return forward, exposed + blocking

    def _estimate_elementwise(self, sizes: ActivationSizes) -> float:
        """Return the time of the memory-bound operators in a block's forward."""
        config, device_type = self.config, self.cluster.device_type
        mode = device_type if self.is_eager else "compiled"
        norm_passes, rotary_passes, activation_passes = _MEMORY_PASSES[mode]
        if config.norm == "layer":
            norm_passes = 2
        if not config.has_gated_mlp:
            activation_passes = 2
        if self.is_eager and device_type == "cpu" and config.activation != "silu":
            activation_passes += _TANH_PASSES
        query_key_passes = rotary_passes if config.rope else 0
        if config.qk_norm:
            query_key_passes += norm_passes
        if config.latent:
            query_key_passes += 2
        residual_passes = self.norm_count * norm_passes + 4
        if self.has_dropout:
            residual_passes += 5 if self.is_eager else 2
        routed_passes = (4 if self.parallel.ep == 1 else 8) * (2 if self.is_eager else 1)

        element_count = sizes.residual * residual_passes
        if self.is_eager:  # Each bias is added in a separate read and write.
            if config.qkv_bias:
                element_count += 2 * sizes.attention
            if config.out_bias:
                element_count += 2 * sizes.residual
            if config.mlp_bias:
                element_count += 2 * (sizes.residual + sizes.intermediate)
        element_count += (
            sizes.queries_and_keys * query_key_passes
            + (sizes.intermediate + sizes.routed_intermediate) * activation_passes
        )
        return self._estimate_memory_pass(element_count + sizes.routed * routed_passes)

    def _count_operators(self, layer: int) -> tuple[int, int]:
        """Return the operators in a block's forward, without and with those of routed experts."""
        parallel = self.parallel
        dense_count = _EAGER_OPERATOR_COUNT if self.is_eager else _COMPILED_OPERATOR_COUNT
        dense_count += 8 * (parallel.cp - 1)
        if parallel.tp > 1:
            dense_count += 4
        moe = self.config.get_layer_experts(layer)
        if not moe:
            return dense_count, dense_count
        routed_count = _EXPERT_OPERATOR_COUNT * 3 // 2 if self.is_eager else _EXPERT_OPERATOR_COUNT
        if parallel.ep > 1:
            routed_count += 8
        if self.cluster.device_type == "cpu":  # A CPU has no grouped matmul.
            routed_count += 3 * moe.expert_count // parallel.ep
        return dense_count, dense_count + routed_count

    def _estimate_launches(
        self, dense_operator_count: int, operator_count: int, recompute: str
    ) -> tuple[float, float]:
        """Return the host's time to launch a block's forward, and its backward with recompute."""
        launch_seconds, launch_factor = self.cluster.launch_seconds, self.framework.launch_factor
        forward = operator_count * launch_seconds * launch_factor
        backward = _BACKWARD_FACTOR * operator_count * launch_seconds * launch_factor
        if recompute == "full":
            backward += forward
        elif recompute == "selective":  # It does not recompute routed experts.
            dispatch = dense_operator_count * launch_seconds * launch_factor
            if self.is_eager:
                dispatch *= _SELECTIVE_DISPATCH_FACTOR
                forward += dispatch
            backward += dispatch
        return forward, backward
