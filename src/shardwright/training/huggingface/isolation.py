"""Probing whether a `transformers` model isolates the documents in a batch.

No model declares this, so it is tested by comparing outputs on random tokens.
"""

import contextlib
import enum
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from shardwright.errors import InputError

_SHORT_LENGTH = 8
_TOLERANCE = 1e-4  # relative to the largest output


class Batching(enum.Enum):
    """How documents are arranged in the batches of a `transformers` model."""

    PACKED = "several documents in a row"
    PADDED = "one document in a row"
    UNPADDED = "one document in a row, and only equal lengths in a batch"


def _draw_tokens(model: Any, row_count: int, length: int) -> Tensor:
    """Return random ids, from the lower half of the vocabulary to avoid image placeholders."""
    vocabulary_size = model.config.get_text_config().vocab_size
    generator = torch.Generator().manual_seed(0)
    return torch.randint(max(vocabulary_size // 2, 2), (row_count, length), generator=generator)


def _is_close(actual: Tensor, expected: Tensor, tolerance: float = _TOLERANCE) -> bool:
    return bool((actual - expected).abs().max() <= tolerance * expected.abs().max())


@torch.no_grad()
def check_causal(model: Any) -> None:
    tokens = _draw_tokens(model, 1, _SHORT_LENGTH)
    full_logits = model(input_ids=tokens, use_cache=False).logits
    prefix_logits = model(input_ids=tokens[:, :-2], use_cache=False).logits
    if not _is_close(prefix_logits, full_logits[:, :-2]):
        raise InputError(
            f"model.source: this {model.config.model_type} is not causal: its tokens attend to "
            "later ones"
        )


def find_rotary_switch_length(config: Any) -> int | None:
    """Return the length above which `longrope` changes its frequencies, for a whole batch."""
    parameters = getattr(config.get_text_config(), "rope_parameters", None) or {}
    for rope in (parameters, *parameters.values()):  # they may be given by layer type
        if isinstance(rope, dict) and rope.get("rope_type") == "longrope":
            return int(rope["original_max_position_embeddings"])
    return None


@torch.no_grad()
def choose_batching(model: Any, row_length: int, device: torch.device) -> Batching:
    """Return the fastest batching in which each document gives the outputs that it gives alone.

    The probes use the full `row_length`, as a model may mix tokens only in large blocks.
    """
    length = min(row_length, find_rotary_switch_length(model.config) or row_length)
    probes = {Batching.PACKED: _ignores_other_documents} if length == row_length else {}
    probes[Batching.PADDED] = _ignores_padding
    on_device = contextlib.nullcontext() if device.type == "cpu" else _RunOnDevice(device)
    with _randomize_zero_parameters(model):
        for batching, probe in probes.items():
            # A model may take no positions, or have a kernel that needs its weights on the device.
            with contextlib.suppress(Exception), on_device, _skip_head(model) as forward:
                if probe(forward, _draw_tokens(model, 2, length)):
                    return batching
    return Batching.UNPADDED


@contextlib.contextmanager
def _randomize_zero_parameters(model: Any) -> Iterator[None]:
    """A layer that starts at zero would mix documents only once it has been trained."""
    zero_parameters = [parameter for parameter in model.parameters() if not parameter.any()]
    generator = torch.Generator().manual_seed(0)
    for parameter in zero_parameters:
        parameter.normal_(std=0.02, generator=generator)
    try:
        yield
    finally:
        for parameter in zero_parameters:
            parameter.zero_()


def _ignores_padding(forward: Callable[..., Tensor], tokens: Tensor) -> bool:
    """This can fail: sparse attention may break ties differently in a longer row."""
    length = (tokens.shape[1] * 2 // 3) | 1  # odd, so not aligned with any block size
    padded = forward(input_ids=tokens[:1])[:, :length]
    return _is_close(padded, forward(input_ids=tokens[:1, :length]))


def _ignores_other_documents(forward: Callable[..., Tensor], tokens: Tensor) -> bool:
    length = tokens.shape[1]
    short_length = min(_SHORT_LENGTH, length)
    odd_third = (length // 3) | 1
    layouts = [
        [short_length // 2, short_length - short_length // 2],  # most failures show here, cheaply
        [odd_third, length - odd_third],
        [1, length - 3, 2] if length > 3 else [1, length - 1],
    ]
    return all(_matches_separate_documents(forward, tokens, lengths) for lengths in layouts)


def _matches_separate_documents(
    forward: Callable[..., Tensor], tokens: Tensor, lengths: Sequence[int]
) -> bool:
    """Return whether documents of `lengths` are isolated in a row. `tokens` has two rows."""
    row, other_row = tokens[:, : sum(lengths)].split(1)
    positions = torch.cat([torch.arange(length) for length in lengths])[None]
    packed = forward(input_ids=row, position_ids=positions)
    bounds = list(itertools.accumulate(lengths, initial=0))
    for start, stop in itertools.pairwise(bounds):
        if not _is_close(packed[:, start:stop], forward(input_ids=row[:, start:stop])):
            return False
    # With equal shapes, there is less rounding to hide a weak dependence on earlier documents.
    last_start = bounds[-2]
    changed_row = torch.cat([other_row[:, :last_start], row[:, last_start:]], 1)
    changed = forward(input_ids=changed_row, position_ids=positions)
    return _is_close(changed[:, last_start:], packed[:, last_start:], _TOLERANCE / 100)


@contextlib.contextmanager
def _skip_head(model: Any) -> Iterator[Callable[..., Tensor]]:
    """Yield a forward function that returns the head's input, as a row's logits are large."""
    head_inputs: list[Tensor] = []

    def record_input(_: object, inputs: tuple[Tensor]) -> Tensor:
        head_inputs.append(inputs[0])
        return inputs[0][:, :1]

    def forward(**inputs: Tensor) -> Tensor:
        logits = model(**inputs, use_cache=False).logits
        return head_inputs.pop() if head_inputs else logits

    with model.get_output_embeddings().register_forward_pre_hook(record_input):
        yield forward


class _RunOnDevice(TorchFunctionMode):
    """Copies each operator's inputs to `device`, so that the model need not fit there."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.device = device

    def __torch_function__(
        self, function: Any, _types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        if function is torch.Tensor.__setitem__:  # it must write to the original
            return function(*args)
        keywords = {name: self._move_tensors(value) for name, value in (kwargs or {}).items()}
        return function(*self._move_tensors(args), **keywords)

    def _move_tensors(self, value: Any) -> Any:
        if type(value) in (list, tuple):
            return type(value)(map(self._move_tensors, value))
        return value.to(self.device) if isinstance(value, Tensor) else value
