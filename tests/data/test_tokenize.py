"""Tokenizing text and records into a token store, and the errors for invalid input."""

import json
import shutil

import pytest
import tokenizers
from transformers import AutoTokenizer

from shardwright import InputError, files
from shardwright.data import readers, tokenize
from shardwright.data.packing import StoreStream
from shardwright.job.model_source import open_model
from tests.data.support import TEXT, make_tokenizer, read_documents
from tests.support import harness


@pytest.mark.parametrize("style", ["byte-level", "sentencepiece"])
def test_splitting_a_long_text_does_not_change_its_tokens(
    build_store, tmp_path, monkeypatch, style
):
    monkeypatch.setattr(tokenize, "PIECE_CHARACTERS", 1500)
    monkeypatch.setattr(readers, "_READ_CHARACTERS", 7001)
    tokenizer_directory = make_tokenizer(tmp_path / "tokenizer", style)
    (tmp_path / "a.txt").write_text(TEXT)
    expected_ids = AutoTokenizer.from_pretrained(tokenizer_directory)(TEXT).input_ids
    assert (expected_ids[0] == 0) == (style == "sentencepiece")
    assert read_documents(build_store(tmp_path / "a.txt", tokenizer_directory)) == [
        [*expected_ids, 1]
    ]


def test_each_document_has_one_bos_and_an_eos_target_when_pad_is_eos(build_store, tmp_path):
    path = harness.write_jsonl(tmp_path / "a.jsonl", [{"text": "cat"}, {"text": "the cat 1234"}])
    store = build_store(path, make_tokenizer(tmp_path / "tokenizer", "sentencepiece"))
    assert [(ids.count(0), ids[0], ids.count(1), ids[-1]) for ids in read_documents(store)] == [
        (1, 0, 1, 1)
    ] * 2
    targets = StoreStream(store, 64, 0).read_rows([0], 2).targets
    assert ((targets == 1).sum(), (targets >= 0).sum()) == (2, len(store.tokens) - 2)


@pytest.mark.parametrize("architecture", ["llama", "qwen2"])
def test_another_models_tokenizer_loads_identically_from_the_export(tmp_path, architecture):
    """Like GPT-2's, this tokenizer gets its class and EOS token only from config.json."""
    tokenizer_directory = tmp_path / "tokenizer"
    bpe = tokenizers.ByteLevelBPETokenizer()
    bpe.train_from_iterator([TEXT], 300, show_progress=False, special_tokens=["<|endoftext|>"])
    tokenizer_directory.mkdir()
    bpe.save(str(tokenizer_directory / "tokenizer.json"))
    (tokenizer_directory / "config.json").write_text('{"model_type": "gpt2"}')
    config = {
        **harness.BASE_CONFIG,
        "model_type": architecture,
        "vocab_size": 320,
        "eos_token_id": 7,
    }
    (tmp_path / "config.json").write_text(json.dumps(config))
    model = open_model(str(tmp_path), str(tokenizer_directory), tmp_path / "cache")
    (tmp_path / "out").mkdir()
    for name, content in model.files.items():
        (tmp_path / "out" / name).write_bytes(content)
    exported = AutoTokenizer.from_pretrained(tmp_path / "out")
    expected_ids = model.tokenizer.load_encoder().encode_ids([TEXT[:500]])
    assert [exported(TEXT[:500]).input_ids] == expected_ids
    assert exported.eos_token_id == json.loads(model.files["config.json"])["eos_token_id"] == 0
    reopened = open_model(str(tmp_path / "out"), "", tmp_path / "cache")
    assert reopened.tokenizer.cache_key == model.tokenizer.cache_key


def test_separator_splits_text_even_across_reads(build_store, tmp_path, monkeypatch):
    monkeypatch.setattr(readers, "_READ_CHARACTERS", 3)
    (tmp_path / "a.txt").write_text("one<SEP>two words<SEP> <SEP>3<SEP>")
    path = harness.write_jsonl(
        tmp_path / "b.jsonl", [{"text": text} for text in ("one", "two words", "3")]
    )
    assert read_documents(build_store(tmp_path / "a.txt", separator="<SEP>")) == read_documents(
        build_store(path)
    )


@pytest.mark.parametrize("name", ["a.txt", "a.jsonl"])
@pytest.mark.parametrize(("byte_order_mark", "newline"), [("\ufeff", "\r\n"), ("", "\r")])
def test_byte_order_marks_and_line_endings_do_not_change_the_tokens(
    build_store, tmp_path, name, byte_order_mark, newline
):
    content = '{"text": "naïve"}\n\n{"text": "b\u2028c"}\n'
    (tmp_path / name).write_text(content)
    (tmp_path / f"b{name}").write_bytes((byte_order_mark + content.replace("\n", newline)).encode())
    assert build_store(tmp_path / f"b{name}").hash == build_store(tmp_path / name).hash


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b'{"text": 7}', "must be text, not 7"),
        (b'{"text": "cut', "not valid JSON"),
        (b"[" * 100000, "nested too deeply"),
        (b'["a"]', "not a JSON object"),
        (b'{"content": "a", "id": 1}', "its fields are content, id"),
        (b'{"text": "caf\xe9"}', "not UTF-8"),
        (b'{"text": "\\ud800"}', "half of a"),
        (b'{"input_ids": [1, 320]}', "token id 320 is beyond the model's vocabulary of 320"),
        (b'{"input_ids": [-1, 2]}', "token id -1"),
        (b'{"input_ids": [1.5, true]}', "list of integers"),
        (b'{"input_ids": [99999999999999999999]}', "beyond the model"),
        (b'{"input_ids": [1, 2], "labels": [1]}', "1 labels for 2 input_ids"),
        (b'{"input_ids": [1, 2], "labels": [1, -1]}', "label -1"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_a_bad_record_is_reported_with_its_file_and_line(build_store, tmp_path, line, message):
    (tmp_path / "a.jsonl").write_bytes(b'{"text": "fine"}\n' * 5 + line + b"\n")
    with pytest.raises(InputError, match=f"a.jsonl, line 6: .*{message}"):
        build_store(tmp_path / "a.jsonl")
    assert not list(tmp_path.glob("cache/stores/*/"))


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", b"one\ntwo\ncaf\xe9", "a.txt, line 3: not UTF-8"),
        ("a.txt", "wide".encode("utf-16-le"), "a.txt, line 1: has a NUL"),
        ("a.txt", b" \n", "is empty"),
        ("a.jsonl", b'{"input_ids": [1, 2], "labels": [1, -100]}', "has no targets"),
        ("a.jsonl.gz", b"\x1f\x8b", "cannot read .*a.jsonl.gz"),
        ("a.tar.gz", b"", "not a text, JSON, CSV, Parquet or token file"),
        ("a.json", b'[{"text": "a"},\n\n {"text": b}]', "a.json, line 3: not valid JSON"),
        ("a.json", b'[{"text": "a"},\n {"text": "b"}', "a.json, line 2: not valid JSON"),
        ("a.json", b'[{"text": "a"}]\n[{"text": "b"}]', "a.json, line 2: .*more follows"),
        ("a.json", b'[{"text": "a"},\n"b"]', "a.json, line 2: not a JSON object"),
        ("a.json", b"[" * 100000, "nested too deeply"),
        ("a.csv", b"id,body\n1,a", "a.csv, line 1: .*its fields are id, body"),
        ("a.csv", b'text\n"a\nb"\nc, d', "a.csv, line 4: 2 cells under a header of 1; quote"),
        ("a.csv", b'id,text\n1,"a\n2,b', "a.csv, line 2: not valid CSV"),
        ("a.csv", b"text,text\na,b", "two columns are called 'text'"),
        ("a.tsv", "text\na".encode("utf-16"), "a.tsv, line 1: not UTF-8"),
        ("a.parquet", b"PAR1", "cannot read .*a.parquet"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_a_bad_file_is_refused(build_store, tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=message):
        build_store(tmp_path / name)


def test_blank_records_of_a_custom_field_are_counted(build_store, tmp_path):
    path = harness.write_jsonl(
        tmp_path / "a.jsonl", [{"body": text} for text in ("a", "", " \n", None, "b")]
    )
    store = build_store(path, field="body")
    assert (store.document_count, store.metadata["blank"]) == (2, 3)


def test_pretokenized_records_are_used_unchanged(build_store, tmp_path):
    records = [
        {"input_ids": [1, 2, 70000]},
        {"input_ids": [4, 5, 6, 0], "labels": [4, -100, 9, 0], "attention_mask": [1, 1, 1, 0]},
    ]
    store = build_store(harness.write_jsonl(tmp_path / "a.jsonl", records), None, vocab_size=70001)
    rows = StoreStream(store, 8, None).read_rows([0], 1)
    assert rows.tokens.tolist() == [[1, 2, 70000, 4, 5, 6, 0, 0]]
    assert rows.targets.tolist() == [[2, 70000, -100, -100, 9, -100, -100, -100]]
    assert rows.positions.tolist() == [[0, 1, 2, 0, 1, 2, 0, 1]]


def test_the_cache_key_depends_on_the_content_and_the_tokenizer(build_store, tmp_path, monkeypatch):
    path = tmp_path / "a.txt"
    tokenizer_directory = make_tokenizer(tmp_path / "tokenizer")
    path.write_text("the cat")
    first = build_store(path, tokenizer_directory)
    assert (
        build_store(shutil.copy(path, tmp_path / "moved.txt"), tokenizer_directory).directory
        == first.directory
    )
    path.write_text("cat the")
    edited = build_store(path, tokenizer_directory)
    swapped = build_store(path, make_tokenizer(tokenizer_directory, text=TEXT[::-1][:5000]))
    assert len({first.hash, edited.hash, swapped.hash}) == 3

    monkeypatch.setattr(files.time, "time", lambda: 1e12)  # the hash of an old file is cached
    build_store(path, tokenizer_directory)
    monkeypatch.setattr(files, "compute_file_checksum", None)
    assert build_store(path, tokenizer_directory).directory == swapped.directory
