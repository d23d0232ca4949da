"""Finding, tokenizing and splitting the data that the settings name."""

from pathlib import Path

from shardwright import files
from shardwright.data import views
from shardwright.data.checksums import DamagedStoreError
from shardwright.data.discovery import DataFile, find_files
from shardwright.data.errors import redact_urls
from shardwright.data.pretokenized import open_token_file
from shardwright.data.selection import SourceFiles, list_earlier_selections, select_files
from shardwright.data.source import DataSource, OpenedSources
from shardwright.data.store_writer import open_store
from shardwright.errors import InputError
from shardwright.job.model_source import ModelInputs
from shardwright.job.source_report import report_selection, report_sources
from shardwright.settings.data import DataSettings
from shardwright.settings.rules import require_keys
from shardwright.settings.schema import Settings


def check_data_settings(settings: Settings, is_training: bool) -> None:
    """Raise InputError for missing or malformed data settings, before any data is read."""
    data = settings.data
    validates_on_held_out = data.valid_share and not data.valid
    if is_training or validates_on_held_out:
        require_keys(settings, "data.train")
        data.check_sample_order()
    else:
        require_keys(settings, "data.valid")


def open_sources(
    data: DataSettings, model: ModelInputs, is_training: bool, resumed_hash: str = ""
) -> dict[str, list[DataSource]]:
    """Return the sources by split: "train" if `is_training`, and "valid" if there are any.

    A resumed run passes its `compute_content_hash` as `resumed_hash`. It keeps the files and stores
    that it began with, even if a new run would omit a file or tokenize it differently.
    """
    found_files = _find_sources(data, is_training)
    selected_files, overlap = select_files(found_files, data)
    if resumed_hash:
        candidates = [selected_files, *list_earlier_selections(found_files, selected_files)]
        opened = _open_for_resume(candidates, data, model, resumed_hash)
    else:
        opened = _open_with_repair(selected_files, data, model, is_training)
    report_selection(found_files, opened.packed, overlap)
    report_sources(opened, data)
    return opened.packed


def compute_content_hash(sources: list[DataSource]) -> str:
    """Return a hash of the tokens of `sources`. For a single store, it is that store's hash."""
    hashes = [[store.hash for store in source.stores] for source in sources]
    if len(hashes) > 1 or len(hashes[0]) > 1:
        return files.compute_digest(hashes)
    return hashes[0][0]


def _find_sources(data: DataSettings, is_training: bool) -> SourceFiles:
    """List the files of every source first, so that a wrong name is reported before tokenizing."""
    entries_by_split = {}
    if is_training or not data.valid:
        entries_by_split["train"] = _group_training_entries(data)
    if data.valid:
        entries_by_split["valid"] = {"data.valid": data.valid}
    return {
        split: {
            name: find_files(f"data.{split}", entries, Path(data.cache), all_splits=True)
            for name, entries in entries_by_source.items()
        }
        for split, entries_by_source in entries_by_split.items()
    }


def _group_training_entries(data: DataSettings) -> dict[str, list[str]]:
    """Return the entries of `data.train` by source name. In a mixture, each entry is a source."""
    if not data.weights:
        return {"data.train": data.train}
    if len(set(data.train)) < len(data.train):
        raise InputError("data.train has an entry twice; give it once, with a larger weight")
    names = _create_short_names(data.train)
    return {f"data.train ({name})": [entry] for name, entry in zip(names, data.train, strict=True)}


def _create_short_names(entries: list[str]) -> list[str]:
    """Return the shortest form of the entries in which they are all distinct."""
    full_names = [redact_urls(entry) for entry in entries]
    base_names = [name if "*" in name else Path(name).name for name in full_names]
    for names in (base_names, full_names):
        if len(set(names)) == len(names):
            return names
    return [f"{number}: {name}" for number, name in enumerate(full_names, 1)]


def _open_for_resume(
    candidates: list[SourceFiles], data: DataSettings, model: ModelInputs, resumed_hash: str
) -> OpenedSources:
    """Return the candidate that has `resumed_hash`, else what a new run would read."""
    results: list[OpenedSources | InputError] = []
    for source_files in candidates:
        try:
            for accept_outdated in (True, False):
                opened = _open_with_repair(
                    source_files, data, model, is_training=True, accept_outdated=accept_outdated
                )
                if compute_content_hash(opened.packed["train"]) == resumed_hash:
                    return opened
            results.append(opened)
        except InputError as error:
            results.append(error)
    if isinstance(results[0], InputError):
        raise results[0]
    return results[0]


def _open_with_repair(
    source_files: SourceFiles,
    data: DataSettings,
    model: ModelInputs,
    is_training: bool,
    accept_outdated: bool = False,
) -> OpenedSources:
    """Retry if building a view finds damage in its parent store, which the retry rebuilds."""
    damaged_directories: set[Path] = set()
    while True:
        try:
            return _open_all_sources(source_files, data, model, is_training, accept_outdated)
        except DamagedStoreError as error:
            if error.directory in damaged_directories:
                raise
            damaged_directories.add(error.directory)


def _open_all_sources(
    source_files: SourceFiles,
    data: DataSettings,
    model: ModelInputs,
    is_training: bool,
    accept_outdated: bool,
) -> OpenedSources:
    sources_by_split = {
        split: [
            _open_source(name, data_files, data, model, accept_outdated)
            for name, data_files in files_by_source.items()
        ]
        for split, files_by_source in source_files.items()
    }
    tokenized = [source for sources in sources_by_split.values() for source in sources]
    if data.valid_share and "train" in sources_by_split:
        unsplit_sources = sources_by_split["train"]
        if not data.valid:
            sources_by_split["valid"] = [
                _split_source(source, data, held_out=True) for source in unsplit_sources
            ]
        sources_by_split["train"] = [
            _split_source(source, data, held_out=False) for source in unsplit_sources
        ]
    if not is_training:
        sources_by_split.pop("train", None)
    packed = {
        split: [_pack_conversations(source, data) for source in sources]
        for split, sources in sources_by_split.items()
    }
    return OpenedSources(tokenized, packed)


def _open_source(
    name: str,
    data_files: list[DataFile],
    data: DataSettings,
    model: ModelInputs,
    accept_outdated: bool,
) -> DataSource:
    """Open one store for all files that need tokenizing, and one for each token file."""
    tokenizer, vocab_size = model.tokenizer, model.config.vocab_size
    record_files = [file for file in data_files if file.kind != "tokens"]
    token_files = [file for file in data_files if file.kind == "tokens"]
    stores = []
    if record_files:
        stores.append(open_store(name, record_files, data, tokenizer, vocab_size, accept_outdated))
    for file in token_files:
        eos_token_id = tokenizer.get_properties(Path(data.cache))["end"] if tokenizer else None
        stores.append(open_token_file(file, data, eos_token_id, vocab_size))
    return DataSource(name, data_files, stores)


def _split_source(source: DataSource, data: DataSettings, held_out: bool) -> DataSource:
    """Return the documents that `data.valid_share` holds out, or the remaining ones."""
    if any(store.document_count < 2 for store in source.stores):
        raise InputError(
            f"data.valid_share holds out whole documents, and {source.name} has a file or all of "
            "its text as one; set data.separator, or give data.valid"
        )
    cache = Path(data.cache)
    stores = [
        views.split_store(store, data.valid_share, held_out, cache) for store in source.stores
    ]
    name = f"Held out of {source.name}" if held_out else source.name
    return DataSource(name, source.files, stores)


def _pack_conversations(source: DataSource, data: DataSettings) -> DataSource:
    """Return `source` with any conversations packed into sequences."""
    cache = Path(data.cache)
    stores = []
    for store in source.stores:
        if store.has_conversations:
            store = views.pack_conversations(store, data.seq_len, data.too_long, cache, source.name)
        stores.append(store)
    return DataSource(source.name, source.files, stores)
