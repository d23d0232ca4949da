"""All file formats and locations give the same documents, and tokenization is resumable."""

import bz2
import csv
import gzip
import http.server
import io
import json
import lzma
import shutil
import sys
import threading
from types import SimpleNamespace

import fsspec
import numpy as np
import pyarrow
import pyarrow.parquet
import pytest

import shardwright
from shardwright import InputError
from shardwright.data import readers, store_writer, tokenize
from tests.data.support import TEXT, make_tokenizer, read_documents
from tests.support import harness

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

TEXTS = [f'{index}; "naïve", 日本語\tand\n\nmore' + "x" * index for index in range(10)]
RECORDS = [{"id": index, "text": text} for index, text in enumerate(TEXTS)]
LINES = [json.dumps(record, ensure_ascii=False).encode() + b"\n" for record in RECORDS]
JSONL = b"".join(LINES)
HALVES = b"".join(LINES[:4]), b"".join(LINES[4:])


def encode_table(delimiter, header=("id", "text"), extra_rows=()):
    output = io.StringIO()
    csv.writer(output, delimiter=delimiter).writerows([header, *extra_rows, *enumerate(TEXTS)])
    return output.getvalue().encode()


def encode_parquet(records):
    output = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), output, row_group_size=3)
    return output.getvalue()


def compress_with_long_window(content):
    compressor = zstd.ZstdCompressor(options={zstd.CompressionParameter.window_log: 28})
    return compressor.compress(content) + compressor.flush()


FILES = {
    "members.json.gz": b"".join(map(gzip.compress, HALVES)),
    "frames.jsonl.zst": b"".join(map(zstd.compress, HALVES)),
    "window.jsonl.zst": compress_with_long_window(JSONL),
    "a.jsonl.xz": lzma.compress(JSONL),
    "A.JSONL.BZ2": bz2.compress(JSONL),
    "upper.jsonl": JSONL.replace(b'"text"', b'"Text"').rstrip(),
    "array.json": json.dumps(RECORDS).encode(),
    "pretty.json": b"\xef\xbb\xbf\r\n" + json.dumps([*RECORDS, {"text": None}], indent=2).encode(),
    "a.csv": encode_table(","),
    "excel.CSV": b"\xef\xbb\xbf\r\n" + encode_table(";", ("ID", " TEXT "), [(), ("", ""), (7, "")]),
    "typed.csv": encode_table(",").replace(b",text", b", text").replace(b',"', b', "'),
    "joined.csv": b"\xef\xbb\xbfid,text\r\n\xef\xbb\xbf" + encode_table(","),
    "a.tsv.gz": gzip.compress(encode_table("\t")),
    "a.parquet": encode_parquet([{"id": 7, "text": None}, *RECORDS]),
}


@pytest.fixture
def expected_hash(build_store, tmp_path):
    store = build_store(harness.write_jsonl(tmp_path / "reference.jsonl", RECORDS))
    assert [len(ids) for ids in read_documents(store)] == [len(text.encode()) + 1 for text in TEXTS]
    return store.hash


@pytest.mark.parametrize("name", FILES)
def test_each_format_gives_the_same_tokens(build_store, tmp_path, monkeypatch, expected_hash, name):
    monkeypatch.setattr(readers, "_READ_CHARACTERS", 7)
    (tmp_path / name).write_bytes(FILES[name])
    assert build_store(tmp_path / name).hash == expected_hash


@pytest.mark.parametrize("name", [name for name in FILES if name.count(".") == 2])
def test_a_truncated_archive_is_reported(build_store, tmp_path, name):
    (tmp_path / name).write_bytes(FILES[name][:-9])
    with pytest.raises(InputError, match=f"cannot read .*{name}"):
        build_store(tmp_path / name)


@pytest.mark.parametrize("read_size", [10, 1000])
@pytest.mark.parametrize("name", ["a.jsonl", "a.json", "a.csv"])
def test_a_record_over_the_limit_is_refused(build_store, tmp_path, monkeypatch, name, read_size):
    monkeypatch.setattr(readers, "MAX_RECORD_CHARACTERS", 100)
    monkeypatch.setattr(readers, "_READ_CHARACTERS", read_size)
    first = {"a.jsonl": "", "a.json": "[", "a.csv": "text"}[name]
    (tmp_path / name).write_text(first + "\n" + json.dumps({"text": "x" * 200}))
    with pytest.raises(InputError, match=f"{name}, line 2: longer than the limit of 100"):
        build_store(tmp_path / name)


def test_skipped_records_are_counted_in_the_output(tmp_path, capsys):
    bad = b'{"content": null}\n{"content": ""}\n{"content": 7}\n{"content": "cut\n'
    (tmp_path / "a.jsonl").write_bytes(b'{"content": "a"}\n{"text": "b"}\n' * 2 + bad + LINES[0])
    data = {"train": tmp_path / "a.jsonl", "field": "content,text", "bad_records": "skip"}
    for _ in range(2):  # from the cache too
        assert shardwright.prepare(model={"source": "tiny"}, data=data).documents == 5
        output = capsys.readouterr().out
        assert "skipped 2 records with no text" in output
        assert f"skipped 2 bad records, such as {tmp_path}/a.jsonl, line 7" in output


def test_a_table_holds_ids_as_json_text(build_store, tmp_path):
    (tmp_path / "a.csv").write_text('text,input_ids,labels\nnot this,"[1, 2]","[-100, 3]"\n')
    store = build_store(tmp_path / "a.csv")
    assert (store.tokens.tolist(), store.labels.tolist()) == ([1, 2], [-100, 3])


def test_remote_directories_and_globs_are_read(build_store, tmp_path, expected_hash):
    filesystem = fsspec.filesystem("memory")
    directory = f"memory://{tmp_path.name}"
    filesystem.pipe(f"{directory}/1.jsonl.gz", gzip.compress(HALVES[0]))
    filesystem.pipe(f"{directory}/2.parquet", encode_parquet(RECORDS[4:]))
    assert build_store(directory).hash == build_store(f"{directory}/*").hash == expected_hash
    filesystem.pipe(f"{directory}/2.parquet", encode_parquet(RECORDS[:3:-1]))
    assert build_store(directory).hash != expected_hash
    for url in (f"{directory}/absent.txt", "nothing://a.txt"):
        with pytest.raises(InputError, match=f"data.train: cannot open {url}"):
            build_store(url)


@pytest.fixture
def web_server():
    """A local HTTP server that sends only the size and type of a file. Yields (host, pages)."""
    pages = {}

    class DataRequestHandler(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            body = pages.get(self.path, b"")
            self.send_response_only(200 if body else 404)
            self.send_header("Content-Length", len(body))
            self.send_header("Content-Type", "text/html" if b"<html>" in body else "text/plain")
            self.end_headers()
            if self.command == "GET":
                self.wfile.write(body)

        do_GET = do_HEAD

    with http.server.HTTPServer(("127.0.0.1", 0), DataRequestHandler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield f"127.0.0.1:{server.server_port}", pages
        server.shutdown()


def test_secrets_in_urls_are_neither_shown_nor_saved(web_server, tmp_path, caplog):
    host, pages = web_server
    pages |= {"/a.jsonl?key=apitoken1": HALVES[0] + b"bad", "/a.jsonl?key=apitoken2": HALVES[1]}
    first_url, second_url, absent_url = (
        f"http://me:apitoken@{host}/a.jsonl?key=apitoken{index}" for index in (1, 2, 3)
    )
    settings = {
        "model.source": "tiny",
        "run.dir": tmp_path / "run",
        "data.cache": tmp_path / "cache",
    }
    settings |= {
        "data.train": [first_url, second_url],
        "data.valid": first_url,
        "data.bad_records": "skip",
    }
    for weights in ([], [1, 2]):
        with caplog.at_level("INFO"):
            job = harness.prepare_job(settings | {"data.weights": weights})
        assert sum(source.stores[0].document_count for source in job.sources) == 10
        assert job.settings.data.valid == [f"http://{host}/a.jsonl"]
    with pytest.raises(InputError, match=f"cannot open http://{host}/a.jsonl: .*404") as error:
        harness.prepare_job(settings | {"data.train": absent_url})
    saved_metadata = [path.read_text() for path in tmp_path.glob("cache/stores/*/store.json")]
    assert "apitoken" not in f"{caplog.text} {job.settings} {error.value} {saved_metadata}"


def test_an_http_source_detects_edits_and_rejects_html_pages(build_store, web_server):
    host, pages = web_server
    pages |= {"/a.txt": b"one", "/corpus/": b"<html>a.txt</html>"}
    first = build_store(f"http://{host}/a.txt")
    assert build_store(f"http://{host}/a.txt").directory == first.directory
    pages["/a.txt"] = b"two"
    assert build_store(f"http://{host}/a.txt").hash != first.hash
    with pytest.raises(InputError, match="corpus/ gives a web page"):
        build_store(f"http://{host}/corpus/")


def test_hub_datasets_are_loaded_by_config_and_split(
    build_store, tmp_path, monkeypatch, expected_hash
):
    monkeypatch.setitem(sys.modules, "datasets", None)
    with pytest.raises(InputError, match=r"shardwright\[datasets\]"):
        build_store("hf:owner/name")
    rows = pyarrow.Table.from_pylist(RECORDS)
    calls = []
    with pyarrow.ipc.new_stream(tmp_path / "a.arrow", rows.schema) as file:
        file.write(rows)

    def load_dataset(*args, split):
        calls.append((*args, split))
        return SimpleNamespace(cache_files=[{"filename": str(tmp_path / "a.arrow")}])

    monkeypatch.setitem(sys.modules, "datasets", SimpleNamespace(load_dataset=load_dataset))
    assert (
        build_store("hf:owner/name").hash
        == build_store("hf:owner/name:main:test").hash
        == expected_hash
    )
    assert calls == [("owner/name", None, "train"), ("owner/name", "main", "test")]


@pytest.fixture
def small_batches(monkeypatch):
    """Tokenize in small batches, and save the progress after each one."""
    monkeypatch.setattr(tokenize, "PIECE_CHARACTERS", 1500)
    monkeypatch.setattr(tokenize, "_BATCH_CHARACTERS", 4000)
    monkeypatch.setattr(readers, "_READ_CHARACTERS", 2001)
    monkeypatch.setattr(store_writer, "SAVE_INTERVAL_SECONDS", 0)


def interrupt_saves(monkeypatch):
    """Interrupt the 9th and the 20th save. Return a list that gets each save's token count."""
    save_progress = store_writer._save_progress
    token_counts = []

    def save_or_interrupt(directory, metadata, *arguments):
        token_counts.append(metadata["tokens"])
        if len(token_counts) in (9, 20):  # the arrays have grown, but the progress file has not
            raise KeyboardInterrupt
        save_progress(directory, metadata, *arguments)

    monkeypatch.setattr(store_writer, "_save_progress", save_or_interrupt)
    return token_counts


def test_interrupted_tokenization_resumes_inside_a_file(
    build_store, tmp_path, monkeypatch, small_batches
):
    tokenizer_directory = make_tokenizer(tmp_path / "tokenizer", "sentencepiece")
    corpus = tmp_path / "data"
    corpus.mkdir()
    (corpus / "a.txt.gz").write_bytes(gzip.compress(TEXT[:60000].encode()))
    records = [{"text": TEXT[start : start + 500]} for start in range(0, 60000, 500)]
    harness.write_jsonl(corpus / "b.jsonl", [*records, {"input_ids": [3, 4], "labels": [-100, 4]}])
    uninterrupted = build_store(corpus, tokenizer_directory)
    shutil.rmtree(uninterrupted.directory)
    token_counts = interrupt_saves(monkeypatch)
    for _ in range(2):
        with pytest.raises(KeyboardInterrupt):
            build_store(corpus, tokenizer_directory)
    assert build_store(corpus, tokenizer_directory).metadata == uninterrupted.metadata
    assert len(token_counts) == len(set(token_counts)) + 2
    assert token_counts == sorted(token_counts)


def test_insufficient_disk_space_is_detected_before_writing(
    build_store, tmp_path, monkeypatch, small_batches
):
    (tmp_path / "a.txt").write_text(TEXT)
    token_counts = interrupt_saves(monkeypatch)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=15000))
    with pytest.raises(InputError, match=r"data.cache: data.train needs about .* MB free"):
        build_store(tmp_path / "a.txt")
    assert not token_counts


def test_concurrent_jobs_build_a_store_once(build_store, tmp_path, monkeypatch, expected_hash):
    shutil.rmtree(tmp_path / "cache/stores")
    tokenize_files = store_writer._tokenize_files
    other_job_is_waiting = threading.Event()
    wait_results = []
    hashes = []

    def wait_and_tokenize(*arguments):
        wait_results.append(other_job_is_waiting.wait(20))
        return tokenize_files(*arguments)

    def run_job():
        hashes.append(build_store(tmp_path / "reference.jsonl").hash)

    monkeypatch.setattr("shardwright.data.cache.log.info", lambda _: other_job_is_waiting.set())
    monkeypatch.setattr(store_writer, "_tokenize_files", wait_and_tokenize)
    threads = [threading.Thread(target=run_job) for _ in range(2)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert (wait_results, hashes) == ([True], [expected_hash] * 2)


def test_prepare_trains_a_tokenizer_that_transformers_loads(tmp_path, capsys):
    from transformers import AutoTokenizer

    (tmp_path / "a.txt").write_text(TEXT[:9000])
    data = {"train": tmp_path / "a.txt"}
    output_directory = tmp_path / "bpe"
    result = shardwright.prepare(data=data, train_tokenizer=output_directory, vocab_size=280)
    tokenizer = AutoTokenizer.from_pretrained(output_directory)
    assert (len(tokenizer), result.tokens) == (280, len(tokenizer(TEXT[:9000]).input_ids) + 1)
    assert tokenizer.decode(tokenizer("unseen ключ").input_ids) == "unseen ключ"
    assert "tokenizing" in capsys.readouterr().out
    shardwright.prepare(model={"source": "tiny"}, data={**data, "tokenizer": output_directory})
    assert "tokenizing" not in capsys.readouterr().out
    np.save(tmp_path / "a.npy", [1, 2])
    with pytest.raises(InputError, match=r"needs text, and .*a.npy holds token ids"):
        shardwright.prepare(data={"train": tmp_path / "a.npy"}, train_tokenizer=tmp_path / "other")
