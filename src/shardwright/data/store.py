"""The token store: data that is tokenized once, and then read through memory maps.

A store is a directory of little-endian arrays. `tokens.bin` has the concatenated documents, and
`offsets.bin` (int64) the start of each and the total length. `labels.bin` (int32) has a label for
each token, and exists only if a record had labels. `store.json` describes the arrays, and each
array has a file of block checksums. A store can also refer to tokens elsewhere: in a pretokenized
file, or in a parent store of which it is a view.
"""

from pathlib import Path
from typing import Any

import numpy as np

from shardwright import files
from shardwright.data.checksums import DamagedStoreError, VerifiedArray, get_checksum_path
from shardwright.data.records import NO_TARGET
from shardwright.errors import InputError

STORE_FORMAT = 1
METADATA_NAME = "store.json"
CHUNK_ELEMENTS = 1 << 20  # array elements that are processed at a time


class TokenStore:
    """Read access to the store in `directory`. Raises `DamagedStoreError` if it is invalid.

    If the store has no tokens of its own, `token_source` is the pretokenized file or the parent
    store. With `vocab_size`, reads check that token ids and labels are in range.
    """

    tokens: VerifiedArray
    labels: VerifiedArray
    offsets: VerifiedArray  # [documents + 1]: the bounds of the documents when concatenated
    starts: VerifiedArray  # [documents]: the index of each document in `tokens`
    sequences: VerifiedArray  # in a packed view: each sequence's first document, then the count

    def __init__(
        self,
        directory: Path,
        token_source: "Path | TokenStore | None" = None,
        vocab_size: int | None = None,
    ) -> None:
        self.directory = directory
        self.metadata = _read_metadata(directory)
        self.has_checksums = "checksum" in self.metadata
        self.arrays: list[VerifiedArray] = []  # excluding those of a parent store
        try:
            self.hash: str = self.metadata["hash"]
            self.document_count: int = self.metadata["documents"]
            self.token_count: int = self.metadata["tokens"]
            # A conversation is never split across sequences.
            self.has_conversations: bool = self.metadata.get("whole", False)
            self._open_arrays(token_source, vocab_size)
        except (KeyError, TypeError, ValueError) as error:
            reason = f"{METADATA_NAME} has a missing or invalid value ({error})"
            raise DamagedStoreError(directory, reason) from None

    def _open_arrays(
        self, token_source: "Path | TokenStore | None", vocab_size: int | None
    ) -> None:
        metadata = self.metadata
        self.offsets = self.starts = self._open_array("offsets.bin", "<i8", self.document_count + 1)
        if isinstance(token_source, TokenStore):
            self.tokens, self.labels = token_source.tokens, token_source.labels
            self.starts = self._open_array("starts.bin", "<i8", self.document_count)
        else:
            id_range = range(vocab_size) if vocab_size else None
            self.tokens = self._open_array(
                "tokens.bin", metadata["dtype"], self.token_count, id_range, token_source
            )
            self.labels = self.tokens
            if metadata["labels"]:
                label_range = range(NO_TARGET, vocab_size) if vocab_size else None
                self.labels = self._open_array("labels.bin", "<i4", self.token_count, label_range)
        if "sequences" in metadata:
            self.sequences = self._open_array("sequences.bin", "<i8", metadata["sequences"] + 1)

    def _open_array(
        self,
        name: str,
        dtype: str,
        length: int,
        value_range: range | None = None,
        external_path: Path | None = None,
    ) -> VerifiedArray:
        path = self.directory / name
        array = VerifiedArray(
            self.directory,
            external_path or path,
            dtype,
            length,
            get_checksum_path(path) if self.has_checksums else None,
            self.metadata["header"] if external_path else 0,
            value_range,
        )
        array.check_sizes()
        self.arrays.append(array)
        return array


def _read_metadata(directory: Path) -> dict[str, Any]:
    """Read and validate `store.json`.

    A store's cache key includes its format, so any other value of `format` means damage.
    """
    try:
        metadata = files.load_json_object(directory / METADATA_NAME)
    except FileNotFoundError:
        raise DamagedStoreError(directory, f"{METADATA_NAME} is missing") from None
    except InputError:
        raise DamagedStoreError(directory, f"{METADATA_NAME} is not a JSON object") from None
    if metadata.get("format") != STORE_FORMAT:
        raise DamagedStoreError(directory, f"{METADATA_NAME} does not have format {STORE_FORMAT}")
    if "checksum" in metadata and metadata != _add_checksum(metadata):
        raise DamagedStoreError(directory, f"{METADATA_NAME} has a wrong checksum")
    return metadata


def write_metadata(directory: Path, metadata: dict[str, Any]) -> None:
    """Complete a store whose arrays and block checksums are written."""
    for path in directory.iterdir():
        files.sync_to_disk(path)
    files.write_atomically(directory / METADATA_NAME, files.serialize_json(_add_checksum(metadata)))


def _add_checksum(metadata: dict[str, Any]) -> dict[str, Any]:
    covered = {name: value for name, value in metadata.items() if name != "checksum"}
    return covered | {"checksum": files.compute_digest(covered)}


def append_array(path: Path, values: Any, dtype: str = "<i8") -> None:
    """Append `values` to the raw array file `path`, converted to `dtype`."""
    with path.open("ab") as file:
        file.write(np.ascontiguousarray(values, dtype).data)
