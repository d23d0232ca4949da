"""Loading Hugging Face weights into the native decoder. Each rank reads only its own slices."""

import functools
from collections.abc import Mapping, Sequence
from pathlib import Path

import torch

from shardwright.architectures import weight_names
from shardwright.architectures.model_config import ModelConfig
from shardwright.architectures.registry import ARCHITECTURES
from shardwright.architectures.weight_names import ADDED_ROWS_SUFFIX, WeightMapping
from shardwright.checkpoint import tensor_io
from shardwright.checkpoint.headers import StoredTensor, read_headers
from shardwright.checkpoint.tensor_io import TensorSlice
from shardwright.errors import InputError
from shardwright.parallel.shard import Shard

_EMBEDDING = "embed_tokens.weight"
_HEAD = "lm_head.weight"


def load_weights(
    paths: Sequence[Path],
    config: ModelConfig,
    parameter_shapes: Mapping[str, tuple[int, ...]],
    shards: Sequence[Shard],
    added_tokens: Mapping[int, Sequence[int]],
) -> None:
    """Fill this rank's `shards` from `paths`. `parameter_shapes` describes the unsharded model."""
    SourceWeights(paths, config, parameter_shapes, added_tokens).load_shards(shards)


class SourceWeights:
    """The weight files of a model with a native architecture.

    Construction raises InputError unless the files match `config`. `added_tokens` maps each new
    token id to the ids that encoded its text before; its row is initialized to their mean.
    """

    def __init__(
        self,
        paths: Sequence[Path],
        config: ModelConfig,
        parameter_shapes: Mapping[str, tuple[int, ...]],
        added_tokens: Mapping[int, Sequence[int]],
    ) -> None:
        self.paths = paths
        self.config = config
        self.added_tokens = added_tokens
        self.directory = paths[0].parent
        self.headers = read_headers(paths)
        shapes = {
            name: shape
            for name, shape in parameter_shapes.items()
            if weight_names.is_exportable(config, name) and not weight_names.is_adapter(name)
        }

        self.embedding_name = self._find_embedding_name(shapes[_EMBEDDING])
        stored_embedding = self.headers.get(self.embedding_name)
        self.embedding_row_count = stored_embedding.shape[0] if stored_embedding else 0
        # Whether the added tokens make the vocabulary larger than the stored embedding.
        self.has_grown = (
            bool(added_tokens) and min(added_tokens) <= self.embedding_row_count < config.vocab_size
        )
        if self.has_grown:
            for name in shapes.keys() & {_EMBEDDING, _HEAD}:
                shapes[name] = (self.embedding_row_count, config.hidden_size)

        mappings = self._map_parameters(shapes)
        self.mappings: dict[str, list[WeightMapping]] = {}
        for mapping in mappings:
            self.mappings.setdefault(mapping.parameter_name, []).append(mapping)

        expected_shapes = weight_names.compute_stored_shapes(mappings, shapes)
        self.has_tied_copy = (
            config.has_tied_embeddings and _HEAD in self.headers and self.embedding_name != _HEAD
        )
        if self.has_tied_copy:
            expected_shapes[_HEAD] = expected_shapes[self.embedding_name]
        self._check_shapes(expected_shapes)

    def _find_embedding_name(self, shape: tuple[int, ...]) -> str:
        """Return the embedding's stored name. A tied one may be stored as the head only."""
        (mapping,) = weight_names.map_parameters(self.config, {_EMBEDDING: shape})
        name = self._find_stored_name(mapping.stored_name)
        if self.config.has_tied_embeddings and name not in self.headers and _HEAD in self.headers:
            return _HEAD
        return name

    def _map_parameters(self, shapes: Mapping[str, tuple[int, ...]]) -> list[WeightMapping]:
        """Return the mappings of `shapes`, with the stored names that these files use."""
        has_fused_experts = any(name.endswith(weight_names.FUSED_GATE_UP) for name in self.headers)
        mappings = []
        for mapping in weight_names.map_parameters(self.config, shapes, has_fused_experts):
            if mapping.parameter_name == _EMBEDDING:
                stored_name = self.embedding_name
            else:
                stored_name = self._find_stored_name(mapping.stored_name)
            mappings.append(mapping._replace(stored_name=stored_name))
        return mappings

    def _find_stored_name(self, name: str) -> str:
        """Return the name under which the files store a tensor, or `name` if they lack it."""
        architecture = ARCHITECTURES[self.config.architecture]
        # With save_original_format=False, `transformers` writes its own module names.
        module_name = name.replace(f".{architecture.module_names.get('mlp', 'mlp')}.", ".mlp.")
        # A model that was saved without its head lacks the prefix.
        for prefix in ("", architecture.weight_prefix):
            for candidate in (name.removeprefix(prefix), module_name.removeprefix(prefix)):
                if candidate in self.headers:
                    return candidate
        return name

    def _check_shapes(self, expected_shapes: dict[str, tuple[int, ...]]) -> None:
        for name, shape in expected_shapes.items():
            stored = self.headers.get(name)
            if stored is None or stored.shape != shape:
                problem = f"has shape {list(stored.shape)}" if stored else "is missing"
                raise InputError(
                    f"{self.directory}: {name} {problem}; config.json requires {list(shape)}"
                )
        for name in self.headers:
            if name in expected_shapes or weight_names.is_cached_buffer(name):
                continue
            if name not in self.prediction_layers:
                raise InputError(f"{self.directory}: config.json does not define the tensor {name}")

    @functools.cached_property
    def prediction_layers(self) -> dict[str, StoredTensor]:
        """The tensors of DeepSeek's multi-token prediction layers, which are not trained."""
        if not self.config.latent:
            return {}
        return {
            name: stored
            for name, stored in self.headers.items()
            if weight_names.is_prediction_layer(name, self.config.layer_count)
        }

    def get_dtype(self, parameter_name: str) -> torch.dtype:
        """Return the narrowest dtype that holds the stored values of `parameter_name`."""
        mappings = self.mappings[parameter_name]
        dtypes = {self.headers[mapping.stored_name].dtype for mapping in mappings}
        return functools.reduce(torch.promote_types, dtypes)

    def load_shards(self, shards: Sequence[Shard]) -> None:
        """Fill `shards`. Those that the files do not store, such as LoRA matrices, are skipped."""
        slices = [
            _compute_overlap(shard, mapping)
            for shard in shards
            for mapping in self.mappings.get(shard.name, ())
        ]
        tensor_io.read_slices(self.paths, slices, self.directory)
        if self.has_tied_copy:
            for tensor_slice in slices:
                if tensor_slice.name == self.embedding_name:
                    self._check_tied_copy(tensor_slice)
        if self.added_tokens:
            for shard in shards:
                name = shard.name.replace(ADDED_ROWS_SUFFIX, ".weight")
                if name in (_EMBEDDING, _HEAD):
                    self._initialize_added_tokens(shard, self.mappings[name][0].stored_name)

    def _check_tied_copy(self, embedding: TensorSlice) -> None:
        for chunk in tensor_io.split_slice(embedding):
            head = TensorSlice(_HEAD, torch.empty_like(chunk.tensor), chunk.offset)
            tensor_io.read_slices(self.paths, [head], self.directory)
            if not torch.equal(head.tensor, chunk.tensor):
                raise InputError(
                    f"{self.directory}: tie_word_embeddings is true, but {_HEAD} differs from the "
                    "embedding"
                )

    def _initialize_added_tokens(self, shard: Shard, stored_name: str) -> None:
        source_rows = {
            token_id: torch.empty(1, self.config.hidden_size)
            for source_ids in self.added_tokens.values()
            for token_id in source_ids
        }
        slices = [
            TensorSlice(stored_name, row, (token_id, 0)) for token_id, row in source_rows.items()
        ]
        tensor_io.read_slices(self.paths, slices, self.directory)

        first_row = shard.offset[0]
        has_only_added_rows = shard.name.endswith(ADDED_ROWS_SUFFIX)
        if not has_only_added_rows:
            # Padding rows get a mean too, so that their logits are not outliers.
            first_new_row = max(self.embedding_row_count - first_row, 0)
            shard.local[first_new_row:] = torch.cat(list(source_rows.values())).mean(0)
        for index, token_id in enumerate(self.config.added_token_ids):
            local_row = (index if has_only_added_rows else token_id) - first_row
            if 0 <= local_row < len(shard.local):
                rows = [source_rows[source_id] for source_id in self.added_tokens[token_id]]
                shard.local[local_row] = torch.cat(rows).mean(0)


def _compute_overlap(shard: Shard, mapping: WeightMapping) -> TensorSlice:
    """Return the rows of `shard` that `mapping` covers, as a slice of the stored tensor."""
    first_row, *other_offsets = shard.offset
    start = max(first_row, mapping.start_row)
    stop = max(start, mapping.start_row + mapping.row_count)
    rows = shard.local[start - first_row : stop - first_row]
    offset = (start - mapping.start_row + mapping.stored_start_row, *other_offsets)
    if mapping.expert_index is not None:
        return TensorSlice(mapping.stored_name, rows[None], (mapping.expert_index, *offset))
    if mapping.is_transposed:
        return TensorSlice(mapping.stored_name, rows.T, offset[::-1])
    return TensorSlice(mapping.stored_name, rows, offset)
