"""The `ModelSpec` of the native decoder, which supports every layout."""

from collections.abc import Callable, Sequence
from typing import Any, Literal

from torch import Tensor, nn

from shardwright.architectures.model_config import ModelConfig
from shardwright.layout.rules import uses_single_sharding_unit
from shardwright.layout.stages import Stage, split_into_stages
from shardwright.model.initialization import initialize_slice
from shardwright.model.layers import Linear
from shardwright.model.lora import check_patterns
from shardwright.model.native import router_statistics
from shardwright.model.native.cuda_graphs import GraphedForward
from shardwright.model.native.decoder import Decoder, build_unsharded_decoder
from shardwright.model.native.experts import RoutedExperts
from shardwright.model.native.partitions import configure_tensor_parallelism, list_partitions
from shardwright.model.native.transforms import transform_decoder
from shardwright.model.parallel_hooks import ParallelHooks
from shardwright.model.spec import (
    Capability,
    LossFunction,
    MetricsFunction,
    ModelDescription,
    ModelStage,
    ParameterShard,
    ParameterSpec,
    ShardingUnit,
)
from shardwright.settings.schema import Settings


class DecoderSpec:
    """Implements `ModelSpec`. With `uses_fused_loss`, backward does not gather the head again."""

    def __init__(self, config: ModelConfig, settings: Settings, uses_fused_loss: bool) -> None:
        self._config, self._settings, self._uses_fused_loss = config, settings, uses_fused_loss
        self._models: list[Decoder] = []  # this rank's stages
        unsharded_model = build_unsharded_decoder(config, settings)
        check_patterns(unsharded_model, settings)
        self._partitions = list_partitions(unsharded_model, settings.parallel.tp)
        parameters = dict(unsharded_model.named_parameters())
        specs = {
            name: self._describe_parameter(name, parameters[name])
            if name in parameters
            else ParameterSpec(tuple(tensor.shape), is_trained=False, is_buffer=True)
            for name, tensor in unsharded_model.state_dict().items()
        }
        self.description = ModelDescription(
            config, specs, split_into_stages(config, settings), frozenset(Capability)
        )

    def _describe_parameter(self, name: str, parameter: nn.Parameter) -> ParameterSpec:
        role: Literal["table", "hidden", ""] = ""
        if name.startswith(("embed_", "lm_head.")):
            role = "table"
        elif name.startswith("layers.") and parameter.ndim == 2 and "router" not in name:
            role = "hidden"
        partition, experts = self._partitions.get(name), self._config.experts
        is_expert_weight = partition is not None and partition.group == "ep"
        return ParameterSpec(
            tuple(parameter.shape),
            parameter.requires_grad,
            role=role,
            partition=partition,
            expert_count=experts.expert_count if experts and is_expert_weight else 0,
            is_tied=self._config.has_tied_embeddings and name.startswith("embed_tokens."),
            has_master_copy=parameter.requires_grad,
        )

    def build_stage(
        self, stage: Stage, hooks: ParallelHooks, compute_loss: LossFunction
    ) -> ModelStage:
        model = Decoder(self._config, self._settings, stage, hooks, compute_loss)
        self._models.append(model)
        if hooks.tp.size > 1:
            configure_tensor_parallelism(model, self._partitions, hooks.tp)
        is_graphed = self._settings.train.cuda_graphs == "on"  # a graph hides its blocks
        has_tied_head = self._config.has_tied_embeddings and stage.is_last
        return ModelStage(
            stage,
            root=model,
            model=model,
            blocks=[model] if is_graphed else list(model.blocks.values()),
            units=self._list_units(model),
            tied_head=model.embed_tokens if has_tied_head else None,
            whole_batch_weights=self._find_whole_batch_weights(model),
        )

    def _list_units(self, model: Decoder) -> list[ShardingUnit]:
        units = [
            ShardingUnit(module, has_experts=True)
            for module in model.modules()
            if type(module) is RoutedExperts
        ]
        if uses_single_sharding_unit(self._settings, self._config):
            return units
        units += map(ShardingUnit, model.blocks.values())
        # A tied embedding is used at both ends of the model, so it stays in the root unit.
        if not self._config.has_tied_embeddings:
            for embedding in model.vocabulary_embeddings:
                is_head = embedding is getattr(model, "lm_head", None)
                is_read = is_head and not self._uses_fused_loss
                units.append(ShardingUnit(embedding, is_read_in_backward=is_read))
        return units

    def _find_whole_batch_weights(self, model: Decoder) -> dict[str, int]:
        parallel = self._settings.parallel
        return {
            f"{name}.weight": int(module.handle)
            for name, module in model.named_modules()
            if isinstance(module, Linear) and ".experts." not in name
            if parallel.cp == 1 and (parallel.tp == 1 or module.precedes_collective)
        }

    def apply_transforms(self, stage: ModelStage) -> None:
        model = stage.root
        assert isinstance(model, Decoder)
        transform_decoder(model, self._settings)
        if self._settings.train.cuda_graphs == "on":
            static_copy = build_unsharded_decoder(self._config, self._settings)
            transform_decoder(static_copy, self._settings)
            vars(model)["forward"] = GraphedForward(model, static_copy)

    def initialize_shards(self, shards: Sequence[ParameterShard]) -> None:
        seed = self._settings.run.seed
        for shard in shards:
            whole_shape = self.description.parameters[shard.name].shape
            initialize_slice(shard.local, shard.name, whole_shape, shard.offset, seed, self._config)

    def discard_statistics(self) -> None:
        for model in self._models:
            for block in model.blocks.values():
                block.router_statistics = None

    def finish_step(self, skip: Tensor, sum_over_ranks: Callable[[Tensor], Any]) -> MetricsFunction:
        experts, moe = self._config.experts, self._settings.moe
        if not experts:
            return dict
        statistics = router_statistics.collect_router_statistics(
            self._models, experts, moe, skip, sum_over_ranks
        )
        return lambda: router_statistics.summarize_router_statistics(statistics, moe)
