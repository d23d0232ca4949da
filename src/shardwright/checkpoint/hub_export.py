"""Exporting a checkpoint as a Hugging Face model directory.

A native model is streamed in chunks of rows, so it is never in memory as a whole.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from shardwright import files
from shardwright.architectures import source, weight_names
from shardwright.architectures.config_reader import parse_model_config
from shardwright.architectures.model_config import ModelConfig
from shardwright.architectures.weight_names import WeightMapping
from shardwright.checkpoint import full_model_export, tensor_io, unused
from shardwright.checkpoint.export_config import build_export_config, remove_code_references
from shardwright.checkpoint.export_values import check_finite
from shardwright.checkpoint.lora import LoraCheckpoint
from shardwright.checkpoint.manifest import WEIGHTS_SLOT, Manifest
from shardwright.checkpoint.staging import stage_directory
from shardwright.checkpoint.tensor_io import TensorSlice
from shardwright.errors import InputError

MAX_FILE_BYTES = 4 << 30
_READ_BATCH_ELEMENTS = 1 << 25
# Every read may open every checkpoint file, so the batch grows with the number of files.
_READ_BATCH_ELEMENTS_PER_FILE = 1 << 21

# Given tensor names, yields the consecutive chunks of those tensors.
ChunkReader = Callable[[Iterable[str]], Iterator[Tensor]]


def export_checkpoint(
    checkpoint: Path, manifest: Manifest, output_directory: Path, dtype: str, adapter_only: bool
) -> None:
    """Write the model, or with `adapter_only` a PEFT adapter, to `output_directory`.

    The config file appears last, so an interrupted export cannot be loaded.
    """
    if source.CONFIG_FILE not in manifest.files:
        raise InputError(
            f"{checkpoint} is a checkpoint of a custom module; load it with shardwright.load"
        )
    source_config = files.read_json(checkpoint / source.CONFIG_FILE)
    config = parse_model_config(source_config, str(checkpoint))
    if not config.is_external and not all(
        weight_names.is_exportable(config, name) for name in manifest.shapes
    ):
        raise InputError(
            f"{checkpoint} was trained with moe.balance = bias, and the {config.architecture} "
            "format cannot store a router bias; branch from it with run.from and moe.balance = "
            "loss, then export the branch"
        )
    if adapter_only and not manifest.settings.get("lora.rank"):
        raise InputError(f"{checkpoint} was not trained with lora.rank, so it has no adapter")
    config_names = (source.CONFIG_FILE, source.ADAPTER_CONFIG_FILE)
    with stage_directory(output_directory, config_names) as directory:
        for name in manifest.model_files:
            # An adapter directory with a `config.json` would be loaded as a full model.
            if name != source.CONFIG_FILE:
                (directory / name).parent.mkdir(exist_ok=True)
                content = remove_code_references(name, (checkpoint / name).read_bytes())
                files.write_atomically(directory / name, content)
        if adapter_only:
            lora_checkpoint = LoraCheckpoint(checkpoint, manifest, config)
            lora_checkpoint.write_peft_adapter(directory, getattr(torch, dtype))
        else:
            _write_model(checkpoint, manifest, source_config, config, directory, dtype)


def _write_model(
    checkpoint: Path,
    manifest: Manifest,
    source_config: dict[str, Any],
    config: ModelConfig,
    directory: Path,
    dtype: str,
) -> None:
    unused_tensors = unused.list_unused(checkpoint, manifest)
    read_trained: ChunkReader
    if config.is_external:
        trained_tensors, class_name = full_model_export.read_export_tensors(
            source_config, checkpoint, manifest, getattr(torch, dtype), bool(unused_tensors)
        )
        source_config = source_config | {"architectures": [class_name]}
        read_trained = functools.partial(map, trained_tensors.__getitem__)
    else:
        lora_checkpoint = LoraCheckpoint(checkpoint, manifest, config)
        trained_tensors, read_trained = _open_decoder(lora_checkpoint, getattr(torch, dtype))

    def read_chunks(names: Iterable[str]) -> Iterator[Tensor]:
        for is_trained, group in itertools.groupby(names, lambda name: name in trained_tensors):
            if is_trained:
                yield from read_trained(group)
            else:
                yield from (unused.read_unused(name, unused_tensors[name]) for name in group)

    templates = trained_tensors | {
        name: torch.empty(stored.shape, dtype=stored.dtype, device="meta")
        for name, stored in unused_tensors.items()
        if name not in trained_tensors
    }
    _write_weight_files(directory, templates, read_chunks)
    exported_config = build_export_config(source_config, dtype, templates)
    files.write_atomically(directory / source.CONFIG_FILE, files.serialize_json(exported_config))


def _open_decoder(
    checkpoint: LoraCheckpoint, dtype: torch.dtype
) -> tuple[dict[str, Tensor], ChunkReader]:
    """Return the tensors to export, on the meta device, and the reader of their values."""
    shapes = checkpoint.base_shapes
    mappings = list(weight_names.map_parameters(checkpoint.config, shapes))
    mappings_by_stored_name: dict[str, list[WeightMapping]] = {}
    for mapping in mappings:
        mappings_by_stored_name.setdefault(mapping.stored_name, []).append(mapping)
    templates = {}
    for name, shape in weight_names.compute_stored_shapes(mappings, shapes).items():
        # Rounding a router's bias would change which experts it selects.
        stored_dtype = torch.float32 if name.endswith("correction_bias") else dtype
        templates[name] = torch.empty(shape, dtype=stored_dtype, device="meta")

    def read_chunks(names: Iterable[str]) -> Iterator[Tensor]:
        chunks = itertools.chain.from_iterable(
            _split_into_chunks(mappings_by_stored_name[name], shapes) for name in names
        )
        for name, rows in _read_merged_chunks(checkpoint, chunks):
            yield check_finite(name, rows.to(templates[name].dtype))

    return templates, read_chunks


def _write_weight_files(
    directory: Path, templates: dict[str, Tensor], read_chunks: ChunkReader
) -> None:
    """Write files of up to `MAX_FILE_BYTES`. Only the shapes and dtypes of `templates` are used."""
    from huggingface_hub import split_state_dict_into_shards_factory

    # The torch variant measures and groups tensors by storage, but we write each one separately.
    split = split_state_dict_into_shards_factory(
        templates,
        get_storage_size=lambda tensor: tensor.nbytes,
        filename_pattern="model{suffix}.safetensors",
        max_shard_size=MAX_FILE_BYTES,
    )
    for file_name, names in split.filename_to_tensors.items():
        file_templates = tensor_io.sort_by_item_size({name: templates[name] for name in names})
        chunks = read_chunks(file_templates)
        tensor_io.write_chunks(directory / file_name, file_templates, chunks, {"format": "pt"})
    if split.is_sharded:
        index = {"metadata": split.metadata, "weight_map": split.tensor_to_filename}
        files.write_atomically(directory / source.WEIGHTS_INDEX_FILE, files.serialize_json(index))


def _split_into_chunks(
    mappings: list[WeightMapping], shapes: dict[str, tuple[int, ...]]
) -> Iterator[list[WeightMapping]]:
    """Yield the mappings of each consecutive byte range of one stored tensor."""
    if mappings[0].is_transposed:
        yield mappings
        return
    for mapping in mappings:
        row_size = math.prod(shapes[mapping.parameter_name][1:])
        rows_per_chunk = max(1, _READ_BATCH_ELEMENTS // 2 // row_size)
        for row in range(0, mapping.row_count, rows_per_chunk):
            row_count = min(rows_per_chunk, mapping.row_count - row)
            yield [mapping._replace(start_row=mapping.start_row + row, row_count=row_count)]


def _read_merged_chunks(
    checkpoint: LoraCheckpoint, chunks: Iterable[list[WeightMapping]]
) -> Iterator[tuple[str, Tensor]]:
    """Yield the stored name and the values of each of `chunks`, which are read in batches."""
    manifest = checkpoint.manifest
    max_elements = max(_READ_BATCH_ELEMENTS, len(manifest.files) * _READ_BATCH_ELEMENTS_PER_FILE)
    batch: list[list[WeightMapping]] = []
    element_count = 0
    for chunk in chunks:
        batch.append(chunk)
        for mapping in chunk:
            row_size = math.prod(manifest.shapes[mapping.parameter_name][1:])
            element_count += mapping.row_count * row_size
        if element_count > max_elements:
            yield from _read_chunk_batch(checkpoint, batch)
            batch = []
            element_count = 0
    yield from _read_chunk_batch(checkpoint, batch)


def _read_chunk_batch(
    checkpoint: LoraCheckpoint, chunks: list[list[WeightMapping]]
) -> Iterator[tuple[str, Tensor]]:
    def allocate_slice(mapping: WeightMapping) -> TensorSlice:
        row_shape = checkpoint.manifest.shapes[mapping.parameter_name][1:]
        offset = (mapping.start_row,) + (0,) * len(row_shape)
        rows = torch.empty(mapping.row_count, *row_shape)
        return TensorSlice(f"{WEIGHTS_SLOT}/{mapping.parameter_name}", rows, offset)

    slices_by_chunk = [[allocate_slice(mapping) for mapping in chunk] for chunk in chunks]
    checkpoint.read_slices(list(itertools.chain.from_iterable(slices_by_chunk)))
    for chunk, slices in zip(chunks, slices_by_chunk, strict=True):
        rows = torch.cat([checkpoint.merge_adapters(tensor_slice) for tensor_slice in slices])
        yield chunk[0].stored_name, rows.T if chunk[0].is_transposed else rows
