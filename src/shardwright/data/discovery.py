"""Resolving the entries of a data setting to files: paths, directories, globs, URLs and `hf:`."""

import contextlib
import glob
import hashlib
import json
import logging
import os
import re
from collections.abc import Hashable, Sequence
from pathlib import Path, PurePath
from typing import IO, Any, NamedTuple

from shardwright import files
from shardwright.data.errors import redact_urls, summarize_error
from shardwright.data.file_listing import expand_glob, identify_files, list_files
from shardwright.data.splits import DATASET_DICT_NAME, find_other_splits
from shardwright.errors import InputError

log = logging.getLogger(__name__)

HUB_DATASET_PREFIX = "hf:"
COMPRESSION_SUFFIXES = (".gz", ".zst", ".zstd", ".xz", ".bz2")
_KIND_BY_SUFFIX = {
    **dict.fromkeys((".jsonl", ".ndjson", ".jsonlines", ".json"), "json"),
    **dict.fromkeys((".idx", ".bin", ".npy"), "tokens"),
    ".txt": "text",
    ".csv": "csv",
    ".tsv": "tsv",
    ".parquet": "parquet",
    ".arrow": "arrow",
}
_UNSUPPORTED_SUFFIXES = (
    *(".zip", ".tar", ".tgz", ".7z"),
    *(".xls", ".xlsx", ".pdf", ".docx"),
    *(".npz", ".pt", ".pkl"),
)
# The metadata and cache files that the `datasets` library writes next to its data files.
_DATASETS_METADATA_NAME = re.compile(
    r"(dataset_(infos?|dict)|state)\.json|cache-[0-9a-f]{16}\w*\.arrow"
)
_SAVED_SHARD_NAME = re.compile(r"data-\d+-of-\d+\.arrow")
# The keys in fsspec's file information whose values change with the file's content.
_VERSION_KEY = re.compile(r"size|etag|mtime|created|updated|.*modif.*|.*md5.*|crc.*|blob_id|sha")


class DataFile(NamedTuple):
    """A local or remote file that a data setting refers to."""

    name: str  # a path, or a redacted URL
    size: int  # in bytes, as stored
    filesystem: Any = None  # the fsspec file system of a remote file
    version: str = ""  # replaces the content hash of a remote file
    url: str = ""  # not redacted, so it must not be logged
    pattern: str = ""  # the entry of the setting that matched the file
    is_private: bool = False  # regardless of its permissions, because a dataset may need a login
    is_other_split: bool = False  # the file is in a dataset split that the setting does not use

    @property
    def compression(self) -> str:
        """The compression suffix, such as ".gz", or "" for an uncompressed file."""
        suffix = self._normalized_path.suffix
        return suffix if suffix in COMPRESSION_SUFFIXES else ""

    @property
    def suffix(self) -> str:
        """The lowercase suffix before any compression suffix."""
        return PurePath(self._normalized_path.name.removesuffix(self.compression)).suffix

    @property
    def kind(self) -> str:
        """The file format that the suffix implies. An unknown suffix implies `text`."""
        return _KIND_BY_SUFFIX.get(self.suffix, "text")

    @property
    def _normalized_path(self) -> PurePath:
        name = self.name.partition("?")[0] if self.filesystem else self.name
        return PurePath(name.lower())

    def open(self) -> IO[bytes]:
        """Open the stored bytes, without decompression."""
        return self.filesystem.open(self.url, "rb") if self.filesystem else open(self.name, "rb")


def is_local_path(name: str) -> bool:
    return "://" not in name and not name.startswith(HUB_DATASET_PREFIX)


def find_files(
    setting: str, patterns: Sequence[str], cache_directory: Path, all_splits: bool = False
) -> list[DataFile]:
    """Return the files that `patterns` match, each once.

    `setting` is `data.train` or `data.valid`. It selects the split of a directory that has several.
    With `all_splits`, the other splits are returned too, marked `is_other_split`.
    """
    data_files: list[DataFile] = []
    for entry in patterns:
        data_files += _resolve_entry(setting, entry, cache_directory)
    for file in data_files:
        _check_supported(setting, file)
    # A Megatron pair is identified by its .bin file.
    data_files = [
        file._replace(name=get_megatron_counterpart(file.name)) if file.suffix == ".idx" else file
        for file in data_files
    ]
    unique_files = _deduplicate_files(data_files)
    return [file for file in unique_files if all_splits or not file.is_other_split]


def get_identities(data_files: Sequence[DataFile]) -> list[Hashable]:
    """Return for each file a value that is equal for all names of that file."""
    local_identities = identify_files([file.name for file in data_files if not file.filesystem])
    return [file.url if file.filesystem else next(local_identities) for file in data_files]


def get_megatron_counterpart(name: str) -> str:
    """Return the name of the `.idx` file for a `.bin` file, and the reverse, in the same case."""
    extension = "idx" if name.lower().endswith("bin") else "bin"
    return name[:-3] + (extension.upper() if name[-3:].isupper() else extension)


def _resolve_entry(setting: str, entry: str, cache_directory: Path) -> list[DataFile]:
    """Return the files that one entry of `setting` matches, which must be at least one."""
    pattern = entry.removeprefix("file://")
    if is_local_path(pattern):
        matches = _find_local_files(setting, pattern, cache_directory)
    else:
        try:
            if "://" in pattern:
                matches = _find_remote_files(setting, pattern)
            else:
                matches = _find_dataset_files(setting, pattern, cache_directory)
        except InputError:
            raise
        except Exception as error:  # the errors of fsspec and `datasets` have no common base class
            cause = error.__cause__ or error  # fsspec's wrapper of an HTTP error has only the URL
            reason = f"{type(cause).__name__}: {summarize_error(cause)}"
            raise InputError(f"{setting}: cannot open {redact_urls(entry)}: {reason}") from None
    if not matches:
        raise InputError(f"{setting}: no such file or directory: {redact_urls(entry)}")
    return [file._replace(pattern=pattern) for file in matches]


def _check_supported(setting: str, file: DataFile) -> None:
    if file.suffix == ".toml":
        name = PurePath(file.name).name
        raise InputError(f"{setting} took {name} for data; put it before the flags")
    if not file.filesystem and os.path.islink(file.name) and not os.path.exists(file.name):
        raise InputError(f"{setting}: {file.name} is a broken symbolic link")
    if file.suffix in _UNSUPPORTED_SUFFIXES or not (file.filesystem or os.path.isfile(file.name)):
        raise InputError(f"{setting}: {file.name} is not a text, JSON, CSV, Parquet or token file")
    if file.kind == "tokens" and (file.filesystem or file.compression):
        raise InputError(
            f"{setting}: {file.name} is read in place, so it must be local and not compressed"
        )


def _deduplicate_files(data_files: list[DataFile]) -> list[DataFile]:
    """Keep the first name of each file, but prefer the selected split and then a non-link."""

    def get_sort_key(index: int) -> tuple[bool, bool]:
        file = data_files[index]
        return file.is_other_split, not file.filesystem and os.path.islink(file.name)

    kept_indices: dict[Hashable, int] = {}
    for index, identity in enumerate(get_identities(data_files)):
        kept_index = kept_indices.get(identity)
        if kept_index is None or get_sort_key(index) < get_sort_key(kept_index):
            kept_indices[identity] = index
    return [data_files[index] for index in sorted(kept_indices.values())]


def _find_local_files(setting: str, pattern: str, cache_directory: Path) -> list[DataFile]:
    def describe_file(path: Path) -> DataFile:
        return DataFile(str(path), path.stat().st_size if path.exists() else 0)

    if os.path.exists(pattern):
        names = [pattern]
    elif os.path.exists(f"{pattern}.idx"):  # Megatron refers to a pair by its common prefix
        names = [f"{pattern}.idx"]
    else:
        names = expand_glob(pattern)
    data_files = []
    for path in map(Path, names):
        if path.is_dir():
            listing = [describe_file(path / name) for name in list_files(path, cache_directory)]
            data_files += _select_data_files(setting, str(path), listing)
        else:
            data_files.append(describe_file(path))
    return data_files


def _select_data_files(setting: str, directory: str, listing: list[DataFile]) -> list[DataFile]:
    """Return the data files in the `listing` of `directory`, with other splits marked."""
    suffixes = set(_KIND_BY_SUFFIX)
    if not any(file.suffix == ".idx" for file in listing):  # many other formats use .bin
        suffixes.remove(".bin")
    names = {file.name for file in listing}
    stale_names = _find_stale_shards(listing)

    def is_data_file(file: DataFile) -> bool:
        has_uncompressed_copy = file.compression and file.name[: -len(file.compression)] in names
        return (
            file.suffix in suffixes
            and not _DATASETS_METADATA_NAME.fullmatch(PurePath(file.name).name)
            and file.name not in stale_names
            and not has_uncompressed_copy
        )

    data_files = list(filter(is_data_file, listing))
    if not data_files:
        raise InputError(
            f"{setting}: {directory} has no .txt, .jsonl, .csv, .parquet or other data file; "
            "use a glob to select files with other extensions"
        )
    data_names = [file.name for file in data_files]
    if skipped := sorted(names.difference(data_names)):
        log.info(f"{setting}: skipped {len(skipped)} copies or other files, such as {skipped[0]}")
    dataset_dict_paths = [name for name in names if PurePath(name).name == DATASET_DICT_NAME]
    other_split_names = find_other_splits(setting, data_names, dataset_dict_paths)
    return [file._replace(is_other_split=file.name in other_split_names) for file in data_files]


def _find_stale_shards(listing: list[DataFile]) -> set[str]:
    """Return the shards that an earlier `save_to_disk` left, which `state.json` does not list."""
    current_shards: dict[str, set[str]] = {}  # by directory
    for file in listing:
        if PurePath(file.name).name == "state.json":
            with contextlib.suppress(ValueError, KeyError, TypeError), file.open() as stream:
                shards = json.loads(stream.read(files.MAX_JSON_BYTES))["_data_files"]
                current_shards[os.path.dirname(file.name)] = {shard["filename"] for shard in shards}
    stale_names = set()
    for file in listing:
        directory, name = os.path.split(file.name)
        is_unlisted = directory in current_shards and name not in current_shards[directory]
        if is_unlisted and _SAVED_SHARD_NAME.fullmatch(name):
            stale_names.add(os.path.join(directory, name))
    return stale_names


def _find_remote_files(setting: str, url: str) -> list[DataFile]:
    import fsspec

    filesystem, pattern = fsspec.url_to_fs(url)
    filesystem.invalidate_cache()  # a cached listing would hide a change

    def describe_file(path: str, info: dict[str, Any]) -> DataFile:
        version_items = sorted(
            (key, str(value)) for key, value in info.items() if _VERSION_KEY.fullmatch(key.lower())
        )
        file_url = filesystem.unstrip_protocol(path)
        if len(version_items) < 2:  # the size alone would not reveal an edit
            with filesystem.open(file_url, "rb") as stream:
                version_items.append(("content", hashlib.file_digest(stream, "sha256").hexdigest()))
        version = f"{path} {version_items}"
        return DataFile(redact_urls(file_url), info["size"] or 0, filesystem, version, file_url)

    # An HTTP listing has no file information, and a "?" in an HTTP URL starts a query.
    is_http = url.startswith(("http://", "https://"))
    if "*" in pattern or (glob.has_magic(pattern) and not is_http):
        matches = filesystem.glob(pattern, detail=True)
    else:
        matches = {pattern: None}
    data_files = []
    for path, listed_info in sorted(matches.items()):
        info = filesystem.info(path) if is_http or not listed_info else listed_info
        if info.get("mimetype") == "text/html" and ".htm" not in path.lower():
            raise InputError(
                f"{setting}: {redact_urls(path)} gives a web page; "
                "name the file itself, or use a glob"
            )
        if info["type"] == "directory":
            listing = [
                describe_file(child_path, child_info)
                for child_path, child_info in sorted(filesystem.find(path, detail=True).items())
                if "/." not in child_path.removeprefix(path)
            ]
            data_files += _select_data_files(setting, redact_urls(url), listing)
        else:
            data_files.append(describe_file(path, info))
    return data_files


def _find_dataset_files(setting: str, entry: str, cache_directory: Path) -> list[DataFile]:
    """Load an `hf:` entry with `datasets`, and return the Arrow files that it has cached."""
    match = re.fullmatch(rf"{HUB_DATASET_PREFIX}([^:]+)(?::([^:]*))?(?::([\w.-]+))?", entry)
    if not match:
        raise InputError(
            f"{setting}: {entry} is not hf:NAME, hf:NAME:CONFIG or hf:NAME:CONFIG:SPLIT"
        )
    try:
        import datasets
    except ImportError:
        raise InputError(f"{setting}: {entry} needs pip install 'shardwright[datasets]'") from None
    dataset_name, config_name, split = match.groups()
    if not split:
        split = "validation" if setting == "data.valid" else "train"
    options = {}
    if os.path.exists(dataset_name):  # the library's default cache would be world-readable
        directory = cache_directory / "datasets" / files.compute_digest(os.geteuid())
        files.make_private_directory(directory)
        options["cache_dir"] = str(directory)
    dataset = datasets.load_dataset(dataset_name, config_name or None, split=split, **options)
    names = [cache_file["filename"] for cache_file in dataset.cache_files]
    return [DataFile(name, os.path.getsize(name), is_private=True) for name in names]
