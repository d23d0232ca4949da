"""Finding a tokenizer's files, loading them, and encoding text."""

import functools
import itertools
import json
import re
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import xxhash

from shardwright.architectures.source import CONFIG_FILE, locate_model_directory
from shardwright.data.errors import summarize_error
from shardwright.errors import InputError
from shardwright.files import compute_digest, read_json, serialize_json, write_atomically

_VOCABULARY_NAMES = ("tokenizer.json", "tokenizer.model", "vocab.json")
TOKENIZER_CONFIG_NAME = "tokenizer_config.json"
CHAT_TEMPLATE_NAME = "chat_template.jinja"
NAMED_TEMPLATES_DIRECTORY = "additional_chat_templates"  # has files such as tool_use.jinja
EOS_TOKEN = "<|endoftext|>"  # of the byte tokenizer and of trained BPE tokenizers
TOKENIZER_FILE_NAMES = (
    *_VOCABULARY_NAMES,
    "merges.txt",
    TOKENIZER_CONFIG_NAME,
    "special_tokens_map.json",
    "added_tokens.json",
    CHAT_TEMPLATE_NAME,
)
CONTEXT_CHARACTERS = 128  # the text on each side of a split point that may affect its tokens
_WORD_END = re.compile(r"(?<=[^\W\d_])[\W\d]")


@dataclass
class Tokenizer:
    """The unmodified files of a tokenizer, which are loaded only when text must be encoded."""

    name: str
    files: dict[str, bytes]  # by relative path
    # The keys of the model's config.json that `transformers` uses to select the tokenizer class.
    model_config: dict[str, Any]

    @property
    def hash(self) -> str:
        """The tokenizer's identity in a checkpoint. Format 1 excludes the named templates."""
        return _hash_files(remove_named_templates(self.files))

    @property
    def cache_key(self) -> str:
        """A hash of everything that determines the tokens of a text."""
        return compute_digest([_hash_files(self.files), self.model_config])

    def get_properties(self, cache_directory: Path) -> dict[str, Any]:
        """Return `size` (of the vocabulary), `start` and `end` (token ids) and `kind` (class)."""

        def read_properties(encoder: TextEncoder) -> dict[str, Any]:
            return {
                "size": encoder.vocab_size,
                "start": encoder.bos_id,
                "end": encoder.eos_id,
                "kind": encoder.class_name,
            }

        return self.compute_cached(cache_directory, "", read_properties)

    def compute_cached(
        self, cache_directory: Path, key: object, compute: Callable[["TextEncoder"], dict[str, Any]]
    ) -> dict[str, Any]:
        """Return `compute(encoder)`, cached as JSON under `key` because loading takes seconds."""
        key_hash = compute_digest(key) if key else ""
        path = cache_directory / "tokenizers" / f"{self.cache_key}{key_hash}.json"
        if not path.exists():
            content = serialize_json(compute(self.load_encoder()))
            path.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(path, content)
        return read_json(path)

    def load_encoder(self) -> "TextEncoder":
        """Load the files with `transformers`. The most recently loaded encoder is reused."""
        model_config = serialize_json(self.model_config) if self.model_config else None
        return _load_encoder(self.name, tuple(self.files.items()), model_config)

    def with_model_config(self, config: dict[str, Any], cache_directory: Path) -> "Tokenizer":
        """Return the tokenizer to save in the checkpoints and exports of a model with `config`.

        If `config` could select another tokenizer class, the current class is made explicit.
        """
        files = dict(self.files)
        tokenizer_config = json.loads(files.get(TOKENIZER_CONFIG_NAME, "{}"))
        model_config = _select_class_keys(config)
        if not tokenizer_config.get("tokenizer_class") and self.model_config != model_config:
            tokenizer_config["tokenizer_class"] = self.get_properties(cache_directory)["kind"]
            files[TOKENIZER_CONFIG_NAME] = serialize_json(tokenizer_config)
        return Tokenizer(self.name, files, model_config)


class TextEncoder:
    """Encodes text with the Rust backend of a `transformers` tokenizer, without truncation."""

    def __init__(self, hf_tokenizer: Any) -> None:
        self.hf_tokenizer = hf_tokenizer
        self._backend = hf_tokenizer.backend_tokenizer
        self._backend.no_truncation()
        self._backend.no_padding()
        self.vocab_size: int = max(self._backend.get_vocab().values()) + 1
        self.class_name = type(hf_tokenizer).__name__
        self.eos_id: int = hf_tokenizer.eos_token_id
        # The BOS token counts only if the tokenizer prepends it to a text.
        default_ids = self._backend.encode("a").ids
        (plain_ids,) = self.encode_ids(["a"])
        has_prefix = default_ids[: len(plain_ids)] != plain_ids
        self.bos_id: int | None = default_ids[0] if has_prefix else None
        self.prefix_ids = [] if self.bos_id is None else [self.bos_id]

    def encode_ids(self, texts: list[str]) -> list[list[int]]:
        """Return the token ids of each text, without special tokens added."""
        return [encoding.ids for encoding in self.encode_batch(texts)]

    def encode_batch(self, texts: list[str], with_offsets: bool = False) -> list[Any]:
        """Return a `tokenizers.Encoding` for each text, without special tokens added."""
        encode = self._backend.encode_batch if with_offsets else self._backend.encode_batch_fast
        return encode(texts, add_special_tokens=False)

    def find_split_point(self, text: str, min_index: int) -> tuple[int, int] | None:
        """Find an index of `text`, from `min_index` on, that no token spans.

        Returns the index and the token count of the `CONTEXT_CHARACTERS` before it, or None. The
        next piece is encoded with that context as a prefix, whose tokens are then dropped, so that
        the tokenizer does not treat the piece as the start of a text.
        """
        for index in itertools.islice(_generate_split_candidates(text, min_index), 64):
            before = text[index - CONTEXT_CHARACTERS : index]
            after = text[index : index + CONTEXT_CHARACTERS]
            # These are single calls, because a batch would wait for the one that is being encoded.
            before_ids = self._backend.encode(before, add_special_tokens=False).ids
            joined_ids = self._backend.encode(before + after, add_special_tokens=False).ids
            if joined_ids[: len(before_ids)] == before_ids:
                return index, len(before_ids)
        return None


def find_tokenizer(setting: str, source: str) -> Tokenizer | None:
    """Return the tokenizer of `source`, or None if it is a model without one.

    `source` is a directory, a hub name or `bytes`. `setting` is its name in error messages.
    """
    if source == "bytes":
        return _create_byte_tokenizer()
    patterns = [CONFIG_FILE, *TOKENIZER_FILE_NAMES, f"{NAMED_TEMPLATES_DIRECTORY}/*.jinja"]
    directory = locate_model_directory(setting, source, patterns)
    if not any((directory / name).exists() for name in _VOCABULARY_NAMES):
        return None
    files = {
        name: (directory / name).read_bytes()
        for name in TOKENIZER_FILE_NAMES
        if (directory / name).exists()
    }
    for path in sorted((directory / NAMED_TEMPLATES_DIRECTORY).glob("*.jinja")):
        files[f"{NAMED_TEMPLATES_DIRECTORY}/{path.name}"] = path.read_bytes()
    if TOKENIZER_CONFIG_NAME in files:
        read_json(directory / TOKENIZER_CONFIG_NAME)  # raises with the path if the JSON is invalid
    config_path = directory / CONFIG_FILE
    config = read_json(config_path) if config_path.exists() else {}
    return Tokenizer(source, files, _select_class_keys(config))


def remove_named_templates(files: dict[str, bytes]) -> dict[str, bytes]:
    """Return a copy of `files` without the chat templates other than the default one."""
    return {
        name: content
        for name, content in files.items()
        if not name.startswith(NAMED_TEMPLATES_DIRECTORY)
    }


def serialize_backend(backend: Any) -> dict[str, bytes]:
    """Return the files from which `transformers` loads the `tokenizers.Tokenizer` `backend`."""
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": EOS_TOKEN}
    return {
        "tokenizer.json": backend.to_str().encode(),
        TOKENIZER_CONFIG_NAME: serialize_json(config),
    }


def _hash_files(files: dict[str, bytes]) -> str:
    hashes = {name: xxhash.xxh3_128_hexdigest(content) for name, content in files.items()}
    return compute_digest(hashes)


def _select_class_keys(config: dict[str, Any]) -> dict[str, Any]:
    return {key: config[key] for key in ("model_type", "tokenizer_class") if config.get(key)}


def _create_byte_tokenizer() -> Tokenizer:
    """Return a tokenizer with one token for each byte value, and an EOS token."""
    import tokenizers
    from tokenizers.pre_tokenizers import ByteLevel

    vocabulary = {symbol: index for index, symbol in enumerate(sorted(ByteLevel.alphabet()))}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    backend.pre_tokenizer = ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.add_special_tokens([EOS_TOKEN])
    return Tokenizer("bytes", serialize_backend(backend), {})


@functools.lru_cache(maxsize=1)
def _load_encoder(
    name: str, files: tuple[tuple[str, bytes], ...], model_config: bytes | None
) -> TextEncoder:
    from transformers import AutoTokenizer

    with tempfile.TemporaryDirectory() as directory:
        for file_name, content in (*files, (CONFIG_FILE, model_config)):
            if content is not None:
                path = Path(directory, file_name)
                path.parent.mkdir(exist_ok=True)
                path.write_bytes(content)
        try:
            encoder = TextEncoder(AutoTokenizer.from_pretrained(directory, trust_remote_code=False))
        except Exception as error:  # the Rust backend raises plain `Exception`
            reason = summarize_error(error).replace(directory, name)
            raise InputError(f"cannot load the tokenizer of {name}: {reason}") from None
    if encoder.eos_id is None:
        raise InputError(
            f"the tokenizer of {name} has no EOS token; set eos_token in its tokenizer_config.json"
        )
    return encoder


def _generate_split_candidates(text: str, min_index: int) -> Iterator[int]:
    """Yield the ends of words, where pre-tokenizers usually split, and then every index."""
    end_index = min(len(text) - CONTEXT_CHARACTERS, min_index + 8192)
    for match in itertools.islice(_WORD_END.finditer(text, min_index, end_index), 32):
        yield match.start()
    yield from range(min_index, end_index)
