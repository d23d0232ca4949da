"""Modifying and training tokenizers: added tokens, chat templates and byte-level BPE."""

import json
import logging
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from shardwright.data.chat import conversation
from shardwright.data.chat.messages import extract_text
from shardwright.data.discovery import DataFile
from shardwright.data.errors import BadRecordError
from shardwright.data.readers import RecordReader
from shardwright.data.records import ChatRecord, Record, TextRecord
from shardwright.data.tokenize import PIECE_CHARACTERS
from shardwright.data.tokenizer import (
    CHAT_TEMPLATE_NAME,
    EOS_TOKEN,
    NAMED_TEMPLATES_DIRECTORY,
    TOKENIZER_CONFIG_NAME,
    TextEncoder,
    Tokenizer,
    find_tokenizer,
    remove_named_templates,
    serialize_backend,
)
from shardwright.errors import InputError
from shardwright.files import serialize_json
from shardwright.settings.data import DataSettings

log = logging.getLogger(__name__)

MAX_TEMPLATE_BYTES = 1 << 20
MAX_BPE_TRAINING_CHARACTERS = 200_000_000  # divided equally among the data files


def add_special_tokens(
    tokenizer: Tokenizer, tokens: Sequence[str], cache_directory: Path
) -> tuple[Tokenizer, dict[int, tuple[int, ...]]]:
    """Return `tokenizer` with `tokens` as special tokens. Existing added tokens are skipped.

    Also returns a mapping from each new id to the ids that encoded its text before.
    """

    def inspect_vocabulary(encoder: TextEncoder) -> dict[str, Any]:
        added_vocabulary = encoder.hf_tokenizer.get_added_vocab()
        vocabulary = encoder.hf_tokenizer.get_vocab()
        new_tokens = [token for token in dict.fromkeys(tokens) if token not in added_vocabulary]
        for token in new_tokens:
            if token in vocabulary or not token.strip():
                raise InputError(
                    f"data.add_tokens: {token!r} is blank or an ordinary token already"
                )
        has_backend_file = "tokenizer.json" in tokenizer.files
        return {
            "size": encoder.vocab_size,
            "new": dict(zip(new_tokens, encoder.encode_ids(new_tokens), strict=True)),
            "backend": (
                None if has_backend_file else encoder.hf_tokenizer.backend_tokenizer.to_str()
            ),
        }

    inspection = tokenizer.compute_cached(cache_directory, ["add", tokens], inspect_vocabulary)
    if not inspection["new"]:
        return tokenizer, {}
    # The JSON is edited directly, so that its hash does not depend on the `transformers` version.
    backend = json.loads(inspection["backend"] or tokenizer.files["tokenizer.json"])
    config = json.loads(tokenizer.files.get(TOKENIZER_CONFIG_NAME, "{}"))
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    previous_ids_by_id = {}
    for token_id, (token, previous_ids) in enumerate(inspection["new"].items(), inspection["size"]):
        entry = {"content": token, **flags, "special": True}
        backend.setdefault("added_tokens", []).append({"id": token_id, **entry})
        if "added_tokens_decoder" in config:
            config["added_tokens_decoder"][str(token_id)] = entry
        previous_ids_by_id[token_id] = tuple(previous_ids)
    edited_files = {
        "tokenizer.json": json.dumps(backend).encode(),
        TOKENIZER_CONFIG_NAME: serialize_json(config),
    }
    tokenizer = replace(tokenizer, files=tokenizer.files | edited_files)
    if tokenizer.get_properties(cache_directory)["size"] != max(previous_ids_by_id) + 1:
        raise InputError(
            f"data.add_tokens: the tokenizer of {tokenizer.name} does not accept added tokens"
        )
    return tokenizer, previous_ids_by_id


def replace_chat_template(tokenizer: Tokenizer, source: str) -> Tokenizer:
    """Return `tokenizer` with the chat templates of `source`.

    `source` is a Jinja file, or a model or tokenizer, whose named templates are copied too.
    """
    path = Path(source)
    if path.suffix == ".jinja" or (path.is_file() and path.name != TOKENIZER_CONFIG_NAME):
        try:
            with path.open(encoding="utf-8-sig") as file:
                templates = {"default": file.read(MAX_TEMPLATE_BYTES + 1)}
        except UnicodeDecodeError:
            raise InputError(f"data.chat_template: {source} is not UTF-8 text") from None
    else:
        templates = _read_templates(find_tokenizer("data.chat_template", source))
    if not templates.get("default") or max(map(len, templates.values())) > MAX_TEMPLATE_BYTES:
        raise InputError(f"data.chat_template: {source} has no template, or one over 1 MiB")
    files = remove_named_templates(tokenizer.files)
    for name, template in templates.items():
        if name == "default":
            files[CHAT_TEMPLATE_NAME] = template.encode()
        else:
            files[f"{NAMED_TEMPLATES_DIRECTORY}/{name}.jinja"] = template.encode()
    config = json.loads(files.get(TOKENIZER_CONFIG_NAME, "{}"))
    if config.pop("chat_template", None):
        files[TOKENIZER_CONFIG_NAME] = serialize_json(config)
    return replace(tokenizer, files=files)


def get_default_template(tokenizer: Tokenizer | None) -> str:
    """Return the source of the default chat template, or "" if there is none."""
    return _read_templates(tokenizer).get("default", "")


def find_stop_token_ids(
    tokenizer: Tokenizer, cache_directory: Path, template_kwargs: dict[str, Any] | None = None
) -> list[int]:
    """Return the ids of the tokens with which the chat template ends an answer and a tool call."""
    variables = template_kwargs or {}

    def find_ids(encoder: TextEncoder) -> dict[str, Any]:
        return {"ids": conversation.find_stop_token_ids(encoder, variables)}

    return tokenizer.compute_cached(cache_directory, ["stop tokens", variables], find_ids)["ids"]


def train_bpe(
    data_files: Sequence[DataFile], data: DataSettings, vocab_size: int
) -> dict[str, bytes]:
    """Train a byte-level BPE tokenizer on the start of each data file, and return its files."""
    import tokenizers
    from tokenizers.pre_tokenizers import ByteLevel

    for file in data_files:
        if file.kind == "tokens":
            raise InputError(f"--train-tokenizer needs text, and {file.name} holds token ids")
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    backend.pre_tokenizer = ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=vocab_size,
        show_progress=False,
        special_tokens=[EOS_TOKEN],
        initial_alphabet=ByteLevel.alphabet(),
    )
    backend.train_from_iterator(_iterate_training_texts(data_files, data, vocab_size), trainer)
    trained_size = backend.get_vocab_size()
    if trained_size < vocab_size:
        log.info(f"The text is enough for only {trained_size:,} tokens of {vocab_size:,}.")
    return serialize_backend(backend)


def _read_templates(tokenizer: Tokenizer | None) -> dict[str, str]:
    """Return the chat templates by name. As in `transformers`, files override the config."""
    files = tokenizer.files if tokenizer else {}
    templates = {}
    for file_name, content in files.items():
        if file_name.endswith(".jinja"):
            name = "default" if file_name == CHAT_TEMPLATE_NAME else Path(file_name).stem
            templates[name] = content.decode(errors="replace")
    if templates:
        return templates
    configured = json.loads(files.get(TOKENIZER_CONFIG_NAME, "{}")).get("chat_template") or ""
    if not isinstance(configured, list):
        return {"default": configured}
    for entry in configured:
        if not re.fullmatch(r"[\w -]+", entry["name"]):  # the name becomes a file name
            raise InputError(
                f"{TOKENIZER_CONFIG_NAME}: {entry['name']!r} is not a valid chat template name"
            )
    return {entry["name"]: entry["template"] for entry in configured}


def _iterate_training_texts(
    data_files: Sequence[DataFile], data: DataSettings, vocab_size: int
) -> Iterator[str]:
    for file in data_files:
        remaining_characters = MAX_BPE_TRAINING_CHARACTERS // len(data_files)
        for location, record in RecordReader([file], data, vocab_size):
            if isinstance(record, BadRecordError) and data.bad_records == "stop":
                raise InputError(f"{location}: {record}")
            text = _extract_record_text(record)[:remaining_characters]
            for start in range(0, len(text), PIECE_CHARACTERS):
                yield text[start : start + PIECE_CHARACTERS]
            remaining_characters -= len(text)
            if remaining_characters <= 0:
                break


def _extract_record_text(record: Record | BadRecordError) -> str:
    if isinstance(record, TextRecord):
        return record.text
    if isinstance(record, ChatRecord):
        return "\n".join(extract_text(message.get("content")) for message in record.messages)
    return ""
