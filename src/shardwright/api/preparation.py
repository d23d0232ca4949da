"""`prepare`: the data processing of `train`, ahead of time and without starting a rank."""

import itertools
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from shardwright.errors import InputError
from shardwright.launch.launcher import apply_saved_settings, read_settings, translate_os_errors
from shardwright.observe import console
from shardwright.settings import rules
from shardwright.settings.load import SettingsSource
from shardwright.settings.schema import Settings

if TYPE_CHECKING:
    from shardwright.job.preparation import Job

DEFAULT_VOCAB_SIZE = 32768


@dataclass
class PrepareResult:
    """The size of one epoch of the training data.

    Attributes:
        documents: The number of documents and conversations.
        tokens: The number of tokens.
        sequences: The number of sequences of `data.seq_len` tokens.
        sample: The decoded sample at position `show`, with its targets between ⟦ and ⟧, or None.
    """

    documents: int
    tokens: int
    sequences: int
    sample: str | None = None


def prepare(
    settings: SettingsSource = None,
    /,
    *,
    show: int | None = None,
    train_tokenizer: str | os.PathLike[str] | None = None,
    vocab_size: int | None = None,
    **sections: Mapping[str, Any],
) -> PrepareResult:
    """Tokenize the data into `data.cache`, where `train` with the same settings finds it.

    Args:
        settings: The path of a TOML file, a `Settings`, or a mapping, as for `train`.
        show: The position of a training sample to decode, counted from 0.
        train_tokenizer: A new or empty directory. A BPE tokenizer is first trained on
            `data.train`, saved there, and used to tokenize the data.
        vocab_size: The vocabulary size of that tokenizer, from 257 to 1,048,576. The default is
            32,768.
        **sections: Settings by section, which override `settings`.

    Returns:
        The size of the training data, and the decoded sample if `show` is given.

    Raises:
        InputError: If an argument, the settings or the data are invalid.
        RunError: If the disk is full.

    Examples:
        >>> print(prepare("run.toml", show=0).sample)
    """
    requested = apply_saved_settings(read_settings(settings, sections), settings)
    if vocab_size is not None and not (train_tokenizer and 257 <= vocab_size <= 1 << 20):
        raise InputError("--vocab-size goes with --train-tokenizer, and is from 257 to 1,048,576")
    if show is not None and show < 0:
        raise InputError("--show takes the position of a sample, from 0")
    from shardwright.job import preparation, settings_resolution

    with console.log_to_stream("stdout"), translate_os_errors():
        tokenizer_directory = Path(train_tokenizer) if train_tokenizer else None
        if tokenizer_directory:
            _train_tokenizer(requested, tokenizer_directory, vocab_size or DEFAULT_VOCAB_SIZE)
        requested = settings_resolution.apply_preparation_options(requested, tokenizer_directory)
        job = preparation.prepare_data(requested)
        stores = [store for source in job.sources for store in source.stores]
        return PrepareResult(
            documents=sum(store.document_count for store in stores),
            tokens=sum(store.token_count for store in stores),
            sequences=job.samples["train"].samples_per_epoch,
            sample=None if show is None else _decode_sample(job, show),
        )


def _train_tokenizer(requested: Settings, directory: Path, vocab_size: int) -> None:
    from shardwright import files
    from shardwright.data.discovery import find_files
    from shardwright.data.vocabulary import train_bpe
    from shardwright.job.defaults import get_cache_directory

    rules.require_keys(requested, "data.train")
    if directory.exists() and any(directory.iterdir()):
        raise InputError(
            f"--train-tokenizer: {directory} is not empty; to use it, set data.tokenizer"
        )
    data_files = find_files("data.train", requested.data.train, get_cache_directory(requested))
    directory.mkdir(parents=True, exist_ok=True)
    console.log.info(f"Training a BPE of {vocab_size:,} tokens")
    for file_name, content in train_bpe(data_files, requested.data, vocab_size).items():
        files.write_atomically(directory / file_name, content)
    console.log.info(f"Saved it. Train with --data.tokenizer {directory}")


def _decode_sample(job: "Job", position: int) -> str:
    """Return the text of a training sample, with document headings and marked targets."""
    rows = job.samples["train"].read_rows([position], 1)
    token_ids, targets, position_ids = (array[0, : rows.lengths[0]].tolist() for array in rows[:3])
    # A token is trained on if the previous token has a target.
    target_flags = [False] + [target >= 0 for target in targets[:-1]]
    document_numbers = itertools.accumulate(int(position_id == 0) for position_id in position_ids)
    tokens = zip(document_numbers, target_flags, token_ids, strict=True)
    parts = []
    previous_document = 0
    for (document, is_target), span in itertools.groupby(tokens, lambda token: token[:2]):
        if document != previous_document:
            parts.append(f"\n--- document {document} ---\n")
            previous_document = document
        text = _decode_tokens(job, [token_id for _, _, token_id in span])
        parts.append(f"⟦{text}⟧" if is_target else text)
    return "".join(parts).lstrip()


def _decode_tokens(job: "Job", token_ids: list[int]) -> str:
    if job.model.tokenizer is None:
        return " ".join(map(str, token_ids))
    return job.model.tokenizer.load_encoder().hf_tokenizer.decode(token_ids)
