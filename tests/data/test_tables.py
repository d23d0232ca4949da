"""Tables and records in the variants that spreadsheets, editors and libraries save."""

import csv
import io
import json

import pyarrow
import pyarrow.parquet
import pytest

from shardwright import InputError
from shardwright.data.columns import convert_rows
from shardwright.data.discovery import find_files
from shardwright.data.errors import BadRecordError
from shardwright.data.readers import RecordReader
from shardwright.settings.data import DataSettings

RECORDS = [{"id": 1, "text": "one, two"}, {"id": 2, "text": "three"}]
JSONL = "".join(json.dumps(record) + "\n" for record in RECORDS)
CSV = 'id,text\n1,"one, two"\n2,three\n'
TSV = "id\ttext\n1\tone, two\n2\tthree\n"


def read_records(path, **data):
    data_files = find_files("data.train", [str(path)], path.parent / "cache")
    for location, record in RecordReader(data_files, DataSettings(**data), 320):
        if isinstance(record, BadRecordError):
            raise InputError(f"{location}: {record}")
        yield record


def read_texts(path, content, **data):
    path.write_text(content)
    return [record.text for record in read_records(path, **data) if record.text]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", f"Support tickets\n{CSV}"),
        ("a.csv", f"Tickets,\nExported on Monday, by Kim\n,\n{CSV}"),
        ("a.csv", f"# a, b, c\n{CSV}"),
        ("a.csv", "sep=;\ntext;id\none, two;1\nthree;2\n"),
        ("a.csv", '\ufeff"sep=:"\r\ntext\r\none, two\r\nthree\r\n'),
        ("a.csv", 'text,id\n"one, two",1,\nthree,2,\n'),
        ("a.csv", 'id,text,\n1,"one, two"\n2,three,,\n'),
        ("a.jsonl.txt", JSONL),
        ("a.txt", JSONL),
        ("part-00000", JSONL),
        ("a.txt", json.dumps(RECORDS, indent=1)),
        ("a.txt", json.dumps({"text": "one, two", "notes": "x" * 70_000}) + '\n{"text": "three"}'),
        ("a.CSV.TXT", CSV),
        ("a.txt", CSV),
        ("a.txt", TSV),
        ("a.json", "\n".join(json.dumps(record, indent=2) for record in RECORDS)),
    ],
    ids=lambda value: value[:20],
)
def test_saved_forms_give_the_same_records(tmp_path, name, content):
    assert read_texts(tmp_path / name, content) == ["one, two", "three"]


@pytest.mark.parametrize(
    "content",
    ["Images, text, and sound\nA, b, c\n", "{a} is a set\n", "[1] A note\n", "text\nmore"],
)
def test_prose_that_resembles_records_is_text(tmp_path, content):
    assert read_texts(tmp_path / "a.txt", content) == [content]


def test_json_lines_without_a_known_field_need_a_choice(tmp_path):
    path, content = tmp_path / "a.txt", '{"body": "a"}\n{"body": "b"}\n'
    with pytest.raises(InputError, match=r"line 1: the file has JSON lines; set data\.field"):
        read_texts(path, content)
    assert read_texts(path, content, field="body") == ["a", "b"]
    assert read_texts(path, content, separator="\n") == content.splitlines()


@pytest.mark.parametrize(
    "texts",
    [
        ['"Opens a quote', "has none", 'is 2"', "last"],
        ['"Yes," she said', "plain"],
        ['"Whole"', 'a "quoted" word'],
        ['"Never closed', "plain"],
    ],
)
def test_quotes_are_text_in_a_tsv_that_does_not_quote(tmp_path, texts):
    content = "id\ttext\n" + "".join(f"{index}\t{text}\n" for index, text in enumerate(texts))
    assert read_texts(tmp_path / "a.tsv", content) == texts


@pytest.mark.parametrize("delimiter", "\t,")
@pytest.mark.parametrize(
    "text", ['"Whole"', 'a "b" c', "two\nlines", "def f():\n\treturn 1", "a\tb", "x\ny, z"]
)
def test_cells_that_a_library_has_quoted_are_unquoted(tmp_path, text, delimiter):
    output = io.StringIO()
    csv.writer(output, delimiter=delimiter).writerows([("id", "text"), (1, text), (2, "plain")])
    assert read_texts(tmp_path / "a.csv", output.getvalue()) == [text, "plain"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "id,text,note\n1,a,b,\n2,c,\n", "line 2: 4 cells under a header of 3; quote"),
        ("a.csv", "id,text,note\n1,a, b,\n", "line 2: 4 cells under a header of 3; quote"),
        ("a.csv", "id,text,\n1,a,\n2,b, c\n", "line 3: 3 cells under a header of 2; quote"),
        ("a.csv", 'id,text\n7,"a\n8,b\n9,2"\n', "line 2: a quote .* makes the next rows a part"),
        ("a.tsv", 'by\ttext\nKim\t"a\nLee\t2"\n', "line 2: .*can be one row or several"),
        ("a.csv", "id,type,body\n1,text,a\n", "line 1: .*id, type, body.*if line 2 is the header"),
        ("a.csv", "Title\nid,body\n1,a\n2,b\n", "line 2: .*its fields are id, body"),
        ("a.csv", "text\none, two\n", "line 2: .*in a first line such as sep=;"),
        ("a.csv", f"```csv\n{CSV}```\n", "line 5: only 1 of the header's 2 cells, in '```'"),
        ("a.jsonl", f"// notes\n{JSONL}", "line 1: not valid JSON .* near '// notes'"),
        ("a.csv.txt", "id,body\n1,a\n", "line 1: .*its fields are id, body"),
    ],
)
def test_an_ambiguous_table_is_refused_with_its_line(tmp_path, name, content, message):
    with pytest.raises(InputError, match=message):
        read_texts(tmp_path / name, content)


def test_arrow_values_are_the_json_that_they_were_made_from():
    objects = [{"a": 1, "inner": [{"x": None, "y": 2}, None]}, {"b": "c"}]
    mapping = pyarrow.map_(pyarrow.string(), pyarrow.int8())
    columns = {
        "struct": pyarrow.array(objects),
        "map": pyarrow.array([[("k", 1)], None], mapping),
        "json": pyarrow.array(['{"a": null}', "bare"], pyarrow.json_()),
    }
    assert list(convert_rows(pyarrow.record_batch(columns))) == [
        {"struct": {"a": 1, "inner": [{"y": 2}, None]}, "map": {"k": 1}, "json": {"a": None}},
        {"struct": {"b": "c"}, "map": None, "json": "bare"},
    ]


@pytest.mark.parametrize("name", ["a.parquet", "saved"])
def test_json_features_of_datasets_read_as_jsonl_does(tmp_path, name):
    datasets = pytest.importorskip("datasets")
    tool = {"type": "function", "function": {"name": "add", "parameters": {"default": None}}}
    messages = [{"role": "user", "content": "Add."}, {"role": "assistant", "content": "Done."}]
    record = {"messages": messages, "tools": [tool]}
    features = {
        "messages": datasets.List({"role": datasets.Value("string"), "content": datasets.Json()}),
        "tools": datasets.List(datasets.Json()),
    }
    dataset = datasets.Dataset.from_list([record], datasets.Features(features))
    (dataset.save_to_disk if name == "saved" else dataset.to_parquet)(tmp_path / name)
    (tmp_path / "a.jsonl").write_text(json.dumps(record))
    (chat,) = read_records(tmp_path / name)
    assert (chat, chat.variables["tools"]) == (*read_records(tmp_path / "a.jsonl"), [tool])
