"""Helpers that several test modules of the data pipeline share."""

import json
import random
import struct
from pathlib import Path

import numpy as np
import tokenizers
from tokenizers import normalizers, pre_tokenizers, processors

from shardwright.checkpoint.manifest import Manifest, Progress
from shardwright.settings.batch_schedule import BatchSchedule
from tests.support import harness

_WORDS = ["the", "cat", "it's", "1234", "naïve", "日本語の文", "🙂", "..."]
_WHITESPACE = ["\n", "\n\n", "   ", "\t"]
TEXT = "".join(random.Random(0).choices([*_WORDS, *_WHITESPACE, "x" * 40, *[" "] * 8], k=30000))


def make_tokenizer(directory, style="byte-level", text=TEXT[:5000]):
    """Train a small BPE tokenizer on `text`, and save it in `directory`.

    The `sentencepiece` style adds a BOS token, and prepends a space marker to each text.
    """
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    if style == "byte-level":
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    else:
        steps = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
        backend.normalizer = normalizers.Sequence(steps)
        backend.post_processor = processors.TemplateProcessing("<s> $A", None, [("<s>", 0)])
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=90, special_tokens=["<s>", "</s>"])
    backend.train_from_iterator([text], trainer)
    backend.enable_truncation(20)  # some published tokenizers have this
    directory.mkdir(exist_ok=True)
    backend.save(str(directory / "tokenizer.json"))
    config = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "eos_token": "</s>",
        "pad_token": "</s>",
    }
    (directory / "tokenizer_config.json").write_text(json.dumps(config))
    return directory


def read_documents(store):
    """Return the token ids of each document in `store`."""
    return [ids.tolist() for ids in np.split(store.tokens, store.offsets[1:-1])]


def write_numbered_documents(path, lengths):
    """Write JSONL documents of `lengths`, whose token ids count up from 1 and so are unique."""
    documents = np.split(np.arange(1, sum(lengths) + 1), np.cumsum(lengths)[:-1])
    return harness.write_jsonl(path, [{"input_ids": ids.tolist()} for ids in documents])


def write_megatron_pair(prefix, lengths, boundaries, dtype="<u2", dtype_code=8):
    """Write a Megatron index, and for fewer than 100 tokens a `.bin` with the ids from 1."""
    byte_offsets = (np.cumsum([0, *lengths]) * np.dtype(dtype).itemsize)[:-1]
    header = struct.pack("<9sQBQQ", b"MMIDIDX\0\0", 1, dtype_code, len(lengths), len(boundaries))
    body_format = f"<{len(lengths)}i{len(lengths) + len(boundaries)}q"
    body = struct.pack(body_format, *lengths, *byte_offsets, *boundaries)
    prefix.with_suffix(".idx").write_bytes(header + body)
    if sum(lengths) < 100:
        np.arange(1, sum(lengths) + 1, dtype=dtype).tofile(prefix.with_suffix(".bin"))
    return prefix


def save_checkpoint(job, step, start_position=0, **identity_overrides):
    """Write a checkpoint without weights, which has only what the data pipeline reads."""
    directory = Path(job.settings.run.dir, f"checkpoints/step-{step}")
    directory.mkdir(parents=True)
    for name, content in job.model.files.items():
        (directory / name).write_bytes(content)
    position = start_position + BatchSchedule(job.settings).count_samples(step)
    manifest = Manifest(
        progress=Progress(step=step, samples=position),
        settings=job.settings.in_force(),
        identity=job.identity.model_copy(update=identity_overrides),
        slots=[],
        shapes={},
        files={},
    )
    manifest.write(directory)
