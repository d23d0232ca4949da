"""Opening the config and the tokenizer of a preset, a hub model, a directory or a checkpoint."""

import json
import logging
import math
import os
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from shardwright import files
from shardwright.architectures import source
from shardwright.architectures.config_reader import parse_model_config
from shardwright.architectures.fallback import parse_transformers_config
from shardwright.architectures.ignored_keys import find_ignored_rates
from shardwright.architectures.model_config import ModelConfig
from shardwright.architectures.presets import PRESETS
from shardwright.architectures.rope import find_ignored_rope_keys
from shardwright.data import vocabulary
from shardwright.data.tokenizer import Tokenizer, find_tokenizer
from shardwright.errors import InputError
from shardwright.job import defaults
from shardwright.job.revision import get_pinned_source
from shardwright.settings.schema import Settings

log = logging.getLogger(__name__)

_PRESET_VOCAB_ALIGNMENT = 64  # Matrix multiplication is faster with a multiple of this size.


@dataclass
class ModelInputs:
    """Everything that describes a model, except its weights."""

    config: ModelConfig
    tokenizer: Tokenizer | None
    files: dict[str, bytes]  # the config, tokenizer and processor files, for every checkpoint
    # The ids that data.add_tokens has added, each with the ids that encoded its text before.
    added_tokens: dict[int, tuple[int, ...]] = field(default_factory=dict)

    @property
    def tokenizer_hash(self) -> str:
        return self.tokenizer.hash if self.tokenizer else ""

    def set_added_tokens(self, added_tokens: dict[int, tuple[int, ...]]) -> None:
        self.added_tokens = added_tokens
        self.config = replace(self.config, added_token_ids=tuple(added_tokens))


def open_model(
    name: str,
    tokenizer_name: str,
    cache: Path,
    init: str = "auto",
    new_tokens: Sequence[str] = (),
    template: str = "",
) -> ModelInputs:
    """Open the model `name`: a preset, a hub name, a model directory or a checkpoint.

    The other parameters are the values of `data.tokenizer`, `data.cache`, `model.init`,
    `data.add_tokens` and `data.chat_template`.
    """
    config_files = _read_config_files(name)
    hf_config = config_files[source.CONFIG_FILE]
    config_path = f"{name}/{source.CONFIG_FILE}"
    if init == "random":
        hf_config.pop("quantization_config", None)  # It describes weights that are not read.
    # Parsing comes first, so that an unsupported model is refused before its tokenizer is read.
    source_config = parse_model_config(hf_config, config_path)
    _report_ignored_keys(hf_config, source_config)

    tokenizer = _open_tokenizer(name, tokenizer_name, config_files, cache)
    added_tokens: dict[int, tuple[int, ...]] = {}
    if tokenizer is None and (new_tokens or template):
        key = "data.add_tokens" if new_tokens else "data.chat_template"
        raise InputError(f"{key} needs a tokenizer and the model has none; set data.tokenizer")
    if tokenizer and new_tokens:
        tokenizer, added_tokens = vocabulary.add_special_tokens(tokenizer, new_tokens, cache)
    if tokenizer and template:
        tokenizer = vocabulary.replace_chat_template(tokenizer, template)
    if tokenizer and name in PRESETS:
        block_count = math.ceil(tokenizer.get_properties(cache)["size"] / _PRESET_VOCAB_ALIGNMENT)
        hf_config["vocab_size"] = block_count * _PRESET_VOCAB_ALIGNMENT
    elif tokenizer and new_tokens:
        vocab_size = source_config.vocab_size
        tokenizer_size = tokenizer.get_properties(cache)["size"]
        if tokenizer_size > vocab_size:
            if min(added_tokens, default=0) > vocab_size:
                raise InputError(
                    f"data.add_tokens: the tokenizer is beyond the vocabulary of {vocab_size}"
                )
            hf_config["vocab_size"] = tokenizer_size

    model_files = {
        file_name: files.serialize_json(content) for file_name, content in config_files.items()
    }
    if source_config.is_external:
        model_files |= _read_processor_files(name)
        if template:  # A processor would prefer this file to the new template.
            model_files.pop(source.PROCESSOR_TEMPLATE_FILE, None)
    if tokenizer:
        model_files |= tokenizer.files
    model = ModelInputs(parse_model_config(hf_config, config_path), tokenizer, model_files)
    model.set_added_tokens(added_tokens)
    return model


def _open_tokenizer(
    model_name: str, tokenizer_name: str, config_files: dict[str, dict[str, Any]], cache: Path
) -> Tokenizer | None:
    """Return the model's tokenizer, or another one, for which `config_files` are updated."""
    if model_name == "tiny" and not tokenizer_name:
        tokenizer_name = "bytes"
    if not tokenizer_name:
        return None if model_name in PRESETS else find_tokenizer("model.source", model_name)
    tokenizer = find_tokenizer("data.tokenizer", tokenizer_name)
    if tokenizer is None:
        raise InputError(f"data.tokenizer: {tokenizer_name} has no tokenizer.json")
    tokenizer = tokenizer.with_model_config(config_files[source.CONFIG_FILE], cache)
    properties = tokenizer.get_properties(cache)
    for content in config_files.values():  # Generation must stop at the end-of-document token.
        eos_value = content.get("eos_token_id")
        eos_token_ids = eos_value if isinstance(eos_value, list) else [eos_value]
        if properties["end"] not in eos_token_ids:
            content.update(bos_token_id=properties["start"], eos_token_id=properties["end"])
    return tokenizer


def read_model_config(settings: Settings) -> ModelConfig:
    """Return the config of `model.source`. A tokenizer is opened only if it may change it."""
    name = os.path.expanduser(get_pinned_source(settings))
    data = settings.data
    if data.tokenizer or data.add_tokens:
        cache = defaults.get_cache_directory(settings)
        return open_model(name, data.tokenizer, cache, "random", data.add_tokens).config
    hf_config = _read_config_files(name)[source.CONFIG_FILE] | {"quantization_config": None}
    return parse_model_config(hf_config, f"{name}/{source.CONFIG_FILE}")


def read_checkpoint_config(checkpoint: Path) -> ModelConfig:
    return parse_model_config(files.read_json(checkpoint / source.CONFIG_FILE), str(checkpoint))


def add_chat_stop_tokens(
    model: ModelInputs, cache: Path, template_kwargs: dict[str, Any] | None = None
) -> None:
    """Add the tokens that end answers and tool calls to the export's generation config."""
    if not model.tokenizer or not vocabulary.get_default_template(model.tokenizer):
        return
    stop_ids = vocabulary.find_stop_token_ids(model.tokenizer, cache, template_kwargs)
    if not stop_ids:
        log.warning(
            "The chat template does not end an answer with a special token, so generation will "
            "not stop there. data.add_tokens can make its marker one."
        )
        return
    hf_config = json.loads(model.files[source.CONFIG_FILE])
    generation_config = json.loads(model.files.get(source.GENERATION_CONFIG_FILE, "null"))
    if not generation_config:
        generation_config = {
            key: value for key, value in hf_config.items() if key.endswith("_token_id")
        }
    eos_token_ids = generation_config.get("eos_token_id", hf_config.get("eos_token_id"))
    if not isinstance(eos_token_ids, list):
        eos_token_ids = [] if eos_token_ids is None else [eos_token_ids]
    if missing_ids := [stop_id for stop_id in stop_ids if stop_id not in eos_token_ids]:
        generation_config = generation_config | {"eos_token_id": eos_token_ids + missing_ids}
        model.files[source.GENERATION_CONFIG_FILE] = files.serialize_json(generation_config)


def _read_config_files(name: str) -> dict[str, dict[str, Any]]:
    """Return the model's config, and its generation config if it has one, by file name."""
    if name in PRESETS:
        return {source.CONFIG_FILE: dict(PRESETS[name])}
    if not Path(name).exists() and "/" not in name:
        raise InputError(
            f"model.source: {name} is not a directory, a hub name (owner/model) or a preset "
            f"({', '.join(PRESETS)})"
        )
    file_names = [source.CONFIG_FILE, source.GENERATION_CONFIG_FILE, source.ADAPTER_CONFIG_FILE]
    directory = source.locate_model_directory("model.source", name, file_names)
    if not (directory / source.CONFIG_FILE).exists():
        source.check_not_adapter(name, directory)
    config_files = {source.CONFIG_FILE: files.read_json(directory / source.CONFIG_FILE)}
    generation_path = directory / source.GENERATION_CONFIG_FILE
    if generation_path.exists():
        config_files[source.GENERATION_CONFIG_FILE] = files.read_json(generation_path)
    return config_files


def _read_processor_files(name: str) -> dict[str, bytes]:
    """Return the files that describe a multimodal model's other inputs, by file name."""
    directory = source.locate_model_directory(
        "model.source", name, [source.CONFIG_FILE, *source.PROCESSOR_FILES]
    )
    paths = (directory / file_name for file_name in source.PROCESSOR_FILES)
    return {path.name: path.read_bytes() for path in paths if path.exists()}


def _report_ignored_keys(hf_config: dict[str, Any], config: ModelConfig) -> None:
    complete_config = hf_config
    if config.is_external:  # Include the defaults that `transformers` would apply.
        complete_config = parse_transformers_config(hf_config).get_text_config().to_dict()
    if rates := list(find_ignored_rates(complete_config)):
        log.info(f"Not applied from the config: {', '.join(rates)}. model.dropout sets dropout.")
    if not config.is_external and (rope_keys := find_ignored_rope_keys(hf_config)):
        log.warning(f"Rotary keys that are ignored, as in transformers: {', '.join(rope_keys)}.")
