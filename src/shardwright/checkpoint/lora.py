"""Exporting a checkpoint's LoRA adapters: merged into the weights, or alone in PEFT's format."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from shardwright import files
from shardwright.architectures import weight_names
from shardwright.architectures.model_config import ModelConfig
from shardwright.architectures.registry import ARCHITECTURES
from shardwright.architectures.source import ADAPTER_CONFIG_FILE
from shardwright.architectures.weight_names import ADDED_ROWS_SUFFIX, WeightMapping
from shardwright.checkpoint import tensor_io
from shardwright.checkpoint.export_values import check_finite
from shardwright.checkpoint.manifest import WEIGHTS_SLOT, Manifest
from shardwright.checkpoint.tensor_io import TensorSlice

log = logging.getLogger(__name__)


class LoraCheckpoint:
    """A checkpoint of a native model, with its adapters, if it has any, loaded into memory."""

    def __init__(self, directory: Path, manifest: Manifest, config: ModelConfig) -> None:
        self.directory = directory
        self.manifest = manifest
        self.config = config
        self.rank = manifest.settings.get("lora.rank", 1)
        self.alpha = manifest.settings.get("lora.alpha", 1)
        self.base_shapes: dict[str, tuple[int, ...]] = {}
        self.adapter_tensors: dict[str, Tensor] = {}
        for name, shape in manifest.shapes.items():
            if weight_names.is_adapter(name):
                self.adapter_tensors[name] = torch.empty(shape)
            else:
                self.base_shapes[name] = shape
        self.read_slices(
            [
                TensorSlice(f"{WEIGHTS_SLOT}/{name}", tensor, (0, 0))
                for name, tensor in self.adapter_tensors.items()
            ]
        )

    def read_slices(self, slices: Sequence[TensorSlice]) -> None:
        paths = [self.directory / name for name in self.manifest.shard_files]
        tensor_io.read_slices(paths, slices, self.directory)

    def _find_lora_matrices(self, parameter_name: str) -> tuple[Tensor, Tensor] | None:
        """Return the matrices A and B of `parameter_name`, or None if it has no adapter."""
        module_name = parameter_name.removesuffix(".weight")
        lora_a = self.adapter_tensors.get(f"{module_name}.lora_A.weight")
        if lora_a is None:
            return None
        return lora_a, self.adapter_tensors[f"{module_name}.lora_B.weight"]

    def _find_added_rows(self, parameter_name: str) -> Tensor | None:
        return self.adapter_tensors.get(parameter_name.removesuffix(".weight") + ADDED_ROWS_SUFFIX)

    def merge_adapters(self, tensor_slice: TensorSlice) -> Tensor:
        """Merge the LoRA update and added tokens, in place, into a slice of complete rows."""
        parameter_name = tensor_slice.name.partition("/")[2]
        rows = tensor_slice.tensor
        start = tensor_slice.offset[0]
        stop = start + len(rows)
        if matrices := self._find_lora_matrices(parameter_name):
            lora_a, lora_b = matrices
            rows.addmm_(lora_b[start:stop], lora_a, alpha=self.alpha / self.rank)
        if (added_rows := self._find_added_rows(parameter_name)) is not None:
            for token_id, row in zip(self.manifest.identity.added, added_rows, strict=False):
                if start <= token_id < stop:
                    rows[token_id - start] = row
        return rows

    def write_peft_adapter(self, output_directory: Path, dtype: torch.dtype) -> None:
        """Write `adapter_model.safetensors` and `adapter_config.json`."""
        matrix_shapes = {name: shape for name, shape in self.base_shapes.items() if len(shape) == 2}
        mappings_by_module: dict[str, list[WeightMapping]] = {}
        for mapping in weight_names.map_parameters(self.config, matrix_shapes):
            module_name = mapping.stored_name.removesuffix(".weight")
            mappings_by_module.setdefault(module_name, []).append(mapping)

        tensors: dict[str, Tensor] = {}
        ranks: dict[str, int] = {}
        token_indices: dict[str, list[int]] = {}
        for module_name, mappings in mappings_by_module.items():
            prefix = f"base_model.model.{module_name}"
            if matrices := self._fuse_lora_matrices(mappings):
                lora_a, lora_b = matrices
                tensors[f"{prefix}.lora_A.weight"] = lora_a
                tensors[f"{prefix}.lora_B.weight"] = lora_b
                ranks[module_name] = len(lora_a)
            if (added_rows := self._find_added_rows(mappings[0].parameter_name)) is not None:
                tensors[f"{prefix}.token_adapter.trainable_tokens_delta"] = added_rows
                token_indices[module_name.rpartition(".")[2]] = list(self.manifest.identity.added)

        tensors = {name: check_finite(name, tensor.to(dtype)) for name, tensor in tensors.items()}
        weights_path = output_directory / "adapter_model.safetensors"
        tensor_io.write_tensors(weights_path, tensors, {"format": "pt"})
        peft_config = files.serialize_json(self._build_peft_config(ranks, token_indices))
        files.write_atomically(output_directory / ADAPTER_CONFIG_FILE, peft_config)

    def _fuse_lora_matrices(self, mappings: list[WeightMapping]) -> tuple[Tensor, Tensor] | None:
        """Return A and B of one stored matrix, or None if none of its parameters has an adapter.

        The adapters of a fused matrix become the diagonal blocks of one adapter of higher rank.
        """
        a_blocks = []
        b_blocks = []
        for mapping in mappings:
            if matrices := self._find_lora_matrices(mapping.parameter_name):
                a_blocks.append(matrices[0])
                b_blocks.append(matrices[1])
            else:
                b_blocks.append(torch.zeros(mapping.row_count, 0))
        if not a_blocks:
            return None
        return torch.cat(a_blocks), torch.block_diag(*b_blocks)

    def _build_peft_config(
        self, ranks: dict[str, int], token_indices: dict[str, list[int]]
    ) -> dict[str, Any]:
        settings = self.manifest.settings
        rank_pattern = {module: rank for module, rank in ranks.items() if rank != self.rank}
        has_base_model = self.manifest.identity.weights and "run.from" not in settings
        if not has_base_model:
            log.warning("The adapter names no base model, as its run did not load one by name.")
        return {
            "peft_type": "LORA",
            "task_type": "CAUSAL_LM",
            "base_model_name_or_path": settings["model.source"] if has_base_model else None,
            "revision": settings.get("model.revision") if has_base_model else None,
            "r": self.rank,
            "lora_alpha": self.alpha,
            "target_modules": list(ranks),
            "rank_pattern": rank_pattern,
            "alpha_pattern": {
                module: self.alpha * rank / self.rank for module, rank in rank_pattern.items()
            },
            "fan_in_fan_out": ARCHITECTURES[self.config.architecture].is_fused_and_transposed,
            "trainable_token_indices": token_indices or None,
        }
