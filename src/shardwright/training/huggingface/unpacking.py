"""Unpacking rows into batches with one document per row, for models that mix packed documents."""

import itertools
from typing import NamedTuple

import torch
from torch import Tensor

from shardwright.data.records import NO_TARGET

_MIN_FILL = 0.7  # the minimum fraction of non-padding tokens in a batch
_MIN_LENGTH = 2  # recurrent models treat a single token as a generation step


class Document(NamedTuple):
    length: int
    start: int  # the index of its first token in the flattened rows


def list_documents(positions: Tensor, lengths: Tensor) -> list[Document]:
    """Return the documents of rows with `positions` [rows, length], longest first."""
    documents = []
    row_length = positions.shape[1]
    for row, (starts, length) in enumerate(
        zip(positions.cpu() == 0, lengths.tolist(), strict=True)
    ):
        bounds = [*starts[:length].nonzero().flatten().tolist(), length]
        for start, stop in itertools.pairwise(bounds):
            documents.append(Document(stop - start, row * row_length + start))
    return sorted(documents, reverse=True)


def group_documents(
    documents: list[Document], allows_padding: bool, switch_length: int | None
) -> list[list[Document]]:
    """Group `documents`, which are sorted longest first, into batches.

    Each is at least `_MIN_FILL` full, and has no documents on both sides of `switch_length`.
    """
    groups: list[list[Document]] = []
    token_count = 0
    min_fill = _MIN_FILL if allows_padding else 1
    for document in documents:
        if groups:
            longest = groups[-1][0].length
            padded_count = longest * (len(groups[-1]) + 1)
            fits = token_count + document.length >= min_fill * padded_count
            if fits and not (switch_length and document.length <= switch_length < longest):
                groups[-1].append(document)
                token_count += document.length
                continue
        groups.append([document])
        token_count = document.length
    return groups


def gather_batch(
    tokens: Tensor, targets: Tensor, group: list[Document]
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the tokens and targets of `group`, padded at the end, and each token's packed row.

    The row of padding is -1. An empty `group` gives a batch of only padding.
    """
    lengths, starts = torch.tensor(group or [(0, 0)], device=tokens.device).T[:, :, None]
    padded_length = max(group[0].length if group else 0, _MIN_LENGTH)
    offsets = torch.arange(padded_length, device=tokens.device)
    is_real = offsets < lengths
    indices = torch.where(is_real, starts + offsets, 0)
    return (
        tokens.take(indices),
        torch.where(is_real, targets.take(indices), NO_TARGET),
        torch.where(is_real, indices // tokens.shape[1], -1),
    )
