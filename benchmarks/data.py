"""The speed of `prepare`, against the tokenizer alone and `datasets.map`, and of reading samples.

python benchmarks/data.py prepare TEXT_FILE... [--megabytes 100] [--only NAME...]
python benchmarks/data.py seek   (writes an index of 8 GB to the temporary directory)
python benchmarks/data.py load
"""

import argparse
import itertools
import json
import os
import pickle
import random
import resource
import subprocess
import sys
import tempfile
import time
import tracemalloc
from pathlib import Path

import numpy as np
import xxhash

import shardwright
from shardwright import files
from shardwright.data.checksums import BLOCK_BYTES, get_checksum_path, write_checksums
from shardwright.data.mixing import MixedStream
from shardwright.data.packing import StoreStream
from shardwright.data.store import (
    CHUNK_ELEMENTS,
    STORE_FORMAT,
    TokenStore,
    append_array,
    write_metadata,
)
from shardwright.data.tokenizer import find_tokenizer

MODEL = "HuggingFaceTB/SmolLM2-135M"
VOCAB_SIZE = 49152  # of MODEL; as in a run, reads check ids against it
METHODS = ("tokenizer", "jsonl", "one-text", "datasets.map")


def generate_documents(paths, megabytes):
    """Yield random substrings of the texts, of 500 to 8,000 characters."""
    text = "".join(Path(path).read_text() for path in paths)
    generator = random.Random(0)
    remaining_bytes = megabytes * 1e6
    while remaining_bytes > 0:
        start = generator.randrange(len(text))
        document = text[start : start + generator.randint(500, 8000)]
        remaining_bytes -= len(document.encode())
        yield document


def write_documents(path, documents):
    with path.open("w") as file:
        for text in documents:
            file.write(text if path.suffix == ".txt" else json.dumps({"text": text}) + "\n")
    files.sync_to_disk(path)


def time_tokenizer(tokenizer, documents):
    """Time only the tokenizer's calls: neither reading text nor extracting ids."""
    seconds = 0.0
    token_count = 0
    while batch := list(itertools.islice(documents, 1000)):
        start = time.perf_counter()
        encodings = tokenizer.backend_tokenizer.encode_batch_fast(batch, add_special_tokens=False)
        seconds += time.perf_counter() - start
        token_count += sum(map(len, encodings))
    return seconds, token_count


def time_datasets_map(tokenizer, path):
    import datasets

    datasets.disable_progress_bars()
    start = time.perf_counter()
    dataset = datasets.load_dataset("json", data_files=str(path), cache_dir=path.parent)["train"]
    dataset = dataset.map(
        lambda texts: tokenizer(texts, return_attention_mask=False, verbose=False),
        batched=True,
        remove_columns="text",
        input_columns="text",
    )
    seconds = time.perf_counter() - start
    return seconds, sum(len(chunk.values) for chunk in dataset.data["input_ids"].chunks)


def time_prepare(path):
    start = time.perf_counter()
    data = {"train": path, "cache": path.parent / "cache"}
    token_count = shardwright.prepare(model={"source": MODEL}, data=data).tokens
    return time.perf_counter() - start, token_count


def measure_method(method, text_paths, megabytes, directory):
    """Runs in a separate process, so that the peak memory is this method's. Imports are untimed."""
    tokenizer = find_tokenizer("", MODEL).load_encoder().hf_tokenizer
    documents = generate_documents(text_paths, megabytes)
    if method == "tokenizer":
        seconds, token_count = time_tokenizer(tokenizer, documents)
    else:
        path = directory / ("data.txt" if method == "one-text" else "data.jsonl")
        write_documents(path, documents)
        if method == "datasets.map":
            seconds, token_count = time_datasets_map(tokenizer, path)
        else:
            seconds, token_count = time_prepare(path)
    peak_mib = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    throughput = token_count / seconds / 1e6
    print(f"{method}: {seconds:.1f} s, {throughput:.3f}M tokens/s, peak {peak_mib:.0f} MiB")


def write_synthetic_store(directory, document_count, mean_length):
    """Write a token store with documents of random lengths. Its token file is sparse."""
    directory.mkdir()
    lengths = np.random.default_rng(0).integers(1, 2 * mean_length, CHUNK_ELEMENTS)
    token_count = 0
    append_array(directory / "offsets.bin", [0])
    for first_document in range(0, document_count, CHUNK_ELEMENTS):
        ends = token_count + np.cumsum(lengths[: document_count - first_document])
        append_array(directory / "offsets.bin", ends)
        token_count = int(ends[-1])
    with (directory / "tokens.bin").open("wb") as file:
        file.truncate(2 * token_count)
    write_checksums(directory / "offsets.bin")
    write_zero_checksums(directory / "tokens.bin")
    metadata = {"format": STORE_FORMAT, "hash": directory.name, "dtype": "<u2", "labels": False}
    write_metadata(directory, metadata | {"documents": document_count, "tokens": token_count})
    return directory


def write_zero_checksums(path):
    """Write the block checksums of a file of zeros without reading it, as it can be a terabyte."""
    block_count, remainder = divmod(path.stat().st_size, BLOCK_BYTES)
    checksum_path = get_checksum_path(path)
    for size, count in ((BLOCK_BYTES, block_count), (remainder, int(remainder > 0))):
        checksums = np.full(count, xxhash.xxh3_64_intdigest(bytes(size)), "<u8")
        append_array(checksum_path, checksums, "<u8")


def copy_as_for_rank(stream):
    """Return `stream` as a rank receives it, with no block verified yet."""
    return pickle.loads(pickle.dumps(stream))


def measure_seek(directory):
    for document_count in (10**7, 10**9):
        path = write_synthetic_store(directory / str(document_count), document_count, 500)
        with (path / "offsets.bin").open("rb") as file:  # evict it from the page cache
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        tracemalloc.start()
        start = time.perf_counter()
        stream = copy_as_for_rank(StoreStream(TokenStore(path, vocab_size=VOCAB_SIZE), 2048, 0))
        stream.read_rows(range(10**10, 10**10 + 8), 8)
        seconds = time.perf_counter() - start
        peak_mib = tracemalloc.get_traced_memory()[1] / 2**20
        tracemalloc.stop()
        print(f"{document_count:,} documents: open and seek {seconds:.3f} s, {peak_mib:.2f} MiB")
        (path / "offsets.bin").unlink()


def measure_loading(directory):
    streams = {}
    for document_count, mean_length in ((200_000, 500), (4_000_000, 25)):
        path = directory / f"{document_count}-{mean_length}"
        write_synthetic_store(path, document_count, mean_length)
        store = TokenStore(path, vocab_size=VOCAB_SIZE)
        store.tokens[:].sum()  # load it into the page cache
        streams[f"{document_count:,} documents of {mean_length}"] = StoreStream(store, 2048, 0)
    streams["a mixture of the two"] = MixedStream(list(streams.values()), {0: [0.7, 0.3]})
    for label, stream in streams.items():
        stream = copy_as_for_rank(stream)
        start = time.perf_counter()
        for position in range(0, 16000, 8):
            stream.read_rows(range(position, position + 8), 8)
        print(f"{label}: {16000 * 2048 / (time.perf_counter() - start) / 1e6:.1f}M tokens/s")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("benchmark", choices=["prepare", "seek", "load", *METHODS])
    parser.add_argument("texts", nargs="*")
    parser.add_argument("--megabytes", type=int, default=100)
    parser.add_argument("--only", nargs="+", choices=METHODS, default=METHODS)
    args = parser.parse_args()
    if args.benchmark == "prepare":
        for method in args.only:
            arguments = [method, *args.texts, f"--megabytes={args.megabytes}"]
            output = subprocess.check_output([sys.executable, __file__, *arguments], text=True)
            print(output.splitlines()[-1], flush=True)
        return
    with tempfile.TemporaryDirectory() as name:
        if args.benchmark == "seek":
            measure_seek(Path(name))
        elif args.benchmark == "load":
            measure_loading(Path(name))
        else:
            measure_method(args.benchmark, args.texts, args.megabytes, Path(name))


if __name__ == "__main__":
    main()
