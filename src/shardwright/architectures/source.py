"""Finding a model's files, in a directory or on the Hugging Face hub."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from shardwright.errors import InputError
from shardwright.files import read_json

CONFIG_FILE = "config.json"
GENERATION_CONFIG_FILE = "generation_config.json"
ADAPTER_CONFIG_FILE = "adapter_config.json"
WEIGHTS_FILE = "model.safetensors"
WEIGHTS_INDEX_FILE = "model.safetensors.index.json"
PROCESSOR_TEMPLATE_FILE = "chat_template.json"
# The files that `AutoProcessor` reads in addition to the tokenizer's.
PROCESSOR_FILES = (
    "processor_config.json",
    "preprocessor_config.json",
    "video_preprocessor_config.json",
    "audio_tokenizer_config.json",
    PROCESSOR_TEMPLATE_FILE,
)

_COMMIT_PATTERN = "[0-9a-f]{40}"
# `owner/model`, or `owner/model@commit` for one commit of the repository.
_HUB_NAME_PATTERN = re.compile(rf"\w[\w.-]*/\w[\w.-]*(@{_COMMIT_PATTERN})?")
# Weights in any format, also renamed, archived or partly downloaded.
_WEIGHT_FILE_PATTERN = re.compile(
    r"\.(safetensors?|bin|pt|pth|gguf|h5|keras|msgpack|ckpt|onnx|npz|distcp|nemo)\b"
    r"|\.(part|partial|crdownload|download|incomplete|aria2)$"
    r"|^(model|weights)\.(tar|tgz|zip|pkl)\b",
    re.IGNORECASE,
)


def is_hub_name(source: str) -> bool:
    return not Path(source).exists() and bool(_HUB_NAME_PATTERN.fullmatch(source))


def locate_model_directory(setting: str, source: str, file_names: Sequence[str]) -> Path:
    """Return the directory that `source` names. From the hub, download any of `file_names`."""
    if Path(source).is_dir():
        return Path(source)
    if Path(source).is_file():
        if Path(source).name in file_names:
            return Path(source).parent
        raise InputError(f"{setting}: {source} is a file; specify the directory that contains it")
    if not is_hub_name(source):
        raise InputError(
            f"{setting}: there is no directory {source}, and a hub name is owner/model"
        )
    repository, _, commit = source.partition("@")
    return _download_snapshot(setting, repository, commit or None, file_names)


def resolve_commit(repository: str, revision: str) -> str:
    """Return the commit of a branch, tag or commit. An empty `revision` is the default branch."""
    if re.fullmatch(_COMMIT_PATTERN, revision):
        return revision
    return _download_snapshot("model.source", repository, revision or None, [CONFIG_FILE]).name


def _download_snapshot(
    setting: str, repository: str, revision: str | None, file_names: Sequence[str]
) -> Path:
    from huggingface_hub import snapshot_download, try_to_load_from_cache
    from huggingface_hub.errors import RevisionNotFoundError
    from huggingface_hub.utils.tqdm import tqdm

    class HiddenProgressBar(tqdm):
        def __init__(self, *args: Any, **kwargs: Any) -> None:
            super().__init__(*args, **{**kwargs, "disable": True})

    try:
        weights_are_cached = all(
            try_to_load_from_cache(repository, name, revision=revision)
            for name in file_names
            if name.endswith(".safetensors")
        )
        snapshot = snapshot_download(
            repository,
            revision=revision,
            allow_patterns=list(file_names),
            tqdm_class=HiddenProgressBar if weights_are_cached else None,
        )
        return Path(snapshot)
    except RevisionNotFoundError:
        raise InputError(
            f"model.revision: {repository} has no branch, tag or commit {revision}"
        ) from None
    except Exception as error:  # the hub's errors have no common base class
        raise InputError(f"{setting}: {_describe_hub_error(repository, error)}") from None


def _describe_hub_error(repository: str, error: Exception) -> str:
    from huggingface_hub.errors import GatedRepoError, HfHubHTTPError, RepositoryNotFoundError

    login_hint = "run `hf auth login` or set HF_TOKEN"
    for cause in (error, error.__cause__):  # a refused download is reported as a cache miss
        if isinstance(cause, GatedRepoError):
            return (
                f"{repository} is gated: request access at https://huggingface.co/{repository}, "
                f"then {login_hint}"
            )
        if isinstance(cause, RepositoryNotFoundError):
            return (
                f"{repository} is not a directory, and the hub has no such model; if it is "
                f"private, {login_hint}"
            )
        if isinstance(cause, HfHubHTTPError) and cause.response.status_code in (401, 403):
            return (
                f"the hub denied access to {repository} (HTTP {cause.response.status_code}); "
                f"{login_hint} with a token that can read it"
            )
    reason = str(error).strip().partition("\n")[0][:200]
    return f"{repository} is not a directory, and downloading it from the hub failed: {reason}"


def check_not_adapter(source: str, directory: Path) -> None:
    """Raise InputError for a PEFT adapter, which `transformers` applies even to full weights."""
    if (directory / ADAPTER_CONFIG_FILE).exists():
        base_model = read_json(directory / ADAPTER_CONFIG_FILE).get("base_model_name_or_path")
        raise InputError(
            f"model.source: {source} holds a PEFT adapter ({ADAPTER_CONFIG_FILE}) for "
            f"{base_model or 'an unnamed base model'}. Give a merged model: export the run "
            "without --adapter, or save the result of PEFT's merge_and_unload()"
        )


def find_weight_files(source: str) -> list[Path]:
    """Return the safetensors files of a model; none for a directory that has no weights at all."""
    directory = locate_model_directory(
        "model.source", source, [CONFIG_FILE, ADAPTER_CONFIG_FILE, WEIGHTS_FILE, WEIGHTS_INDEX_FILE]
    )
    check_not_adapter(source, directory)
    if (directory / WEIGHTS_FILE).exists():
        return [directory / WEIGHTS_FILE]
    if (directory / WEIGHTS_INDEX_FILE).exists():
        weight_map = read_json(directory / WEIGHTS_INDEX_FILE).get("weight_map")
        if not isinstance(weight_map, dict) or not weight_map:
            raise InputError(f"{directory / WEIGHTS_INDEX_FILE} has no weight_map")
        names = sorted({Path(str(name)).name for name in weight_map.values()})
        directory = locate_model_directory("model.source", source, [CONFIG_FILE, *names])
        for name in names:
            if not (directory / name).exists():
                raise InputError(
                    f"model.source: {directory / name} is missing; {WEIGHTS_INDEX_FILE} lists it"
                )
        return [directory / name for name in names]
    # Starting from random weights by accident would waste the whole run.
    unread_file = min(_find_other_weight_files(directory), default=None)
    if unread_file or is_hub_name(source) or _is_hub_snapshot(directory):
        detail = f" ({unread_file.relative_to(directory)} is not read)" if unread_file else ""
        raise InputError(
            f"model.source: {source} has no {WEIGHTS_FILE} or {WEIGHTS_INDEX_FILE}{detail}; "
            "finish any download, save it again with transformers, or set model.init = random"
        )
    return []


def _is_hub_snapshot(directory: Path) -> bool:
    """Return whether `directory` is in the hub cache, where incomplete files are not listed."""
    return directory.resolve().match("models--*/snapshots/*")


def _find_other_weight_files(directory: Path) -> Iterator[Path]:
    """Yield the files that show that `directory` is meant to have weights."""
    yield from (path for path in directory.iterdir() if _WEIGHT_FILE_PATTERN.search(path.name))
    yield from directory.glob(".cache/huggingface/download/*.incomplete")
    # A subdirectory may hold data files with the same suffixes, or a separate model.
    for pattern in ("*/*model*", "*/consolidated*"):
        for path in directory.glob(pattern):
            if _WEIGHT_FILE_PATTERN.search(path.name) and not (path.parent / CONFIG_FILE).exists():
                yield path
