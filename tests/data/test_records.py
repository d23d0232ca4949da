"""Record formats: every part of a record is trained on as intended, or the record is refused."""

import json
import subprocess
import sys
import tomllib

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from transformers import AutoTokenizer

import shardwright
from shardwright import InputError
from shardwright.cli.main import main
from shardwright.data.tokenizer import find_tokenizer
from shardwright.parallel.world import join_world
from shardwright.settings.load import format_toml, load_settings
from shardwright.settings.schema import TrainSettings
from tests.support import harness

BODY = (
    "{% if m.reasoning_content %}({{ m.reasoning_content }}){% endif %}{{ m.content }}"
    "{% for c in m.tool_calls %}"
    "{{ c.function.name }}{{ c.function.arguments | tojson }}{% endfor %}"
)
TOOLS_HEADER = "{% if tools %}{{ tools | tojson }}{% endif %}"
CALL_TEXT = 'add{"x": 1}'


def create_template(body=BODY, header=TOOLS_HEADER):
    return (
        f"{header}{{% for m in messages %}}<{{{{ m.role }}}}>{body}<e>{{% endfor %}}"
        "{{ '<assistant>' if add_generation_prompt }}"
    )


def make_user(content="q", **fields):
    return {"role": "user", "content": content, **fields}


def make_assistant(content="a", **fields):
    return {"role": "assistant", "content": content, **fields}


def create_call(arguments, name="add"):
    return {"type": "function", "function": {"name": name, "arguments": arguments}}


def create_tool(name, parameter):
    properties = {parameter: {"type": "string"}}
    return {"type": "function", "function": {"name": name, "parameters": properties}}


TEMPLATE = create_template()
CONTENT_ONLY = create_template("{{ m.content }}", "")
STRIPS_REASONING = create_template("{{ m.content.split('</think>') | last }}")
EXCHANGE = [make_user(), make_assistant()]
PAIR = {"prompt": "q", "completion": "a"}
TOOL_RESULT = {"role": "tool", "content": "2"}
TOOL_SAMPLE = f"<user>q<e><assistant>⟦{CALL_TEXT}<e>⟧<tool>2<e><assistant>⟦a<e>⟧"


@pytest.fixture
def create_settings(tmp_path):
    def create_settings(records, template=TEMPLATE, **data):
        if isinstance(records, list):
            records = harness.write_jsonl(tmp_path / "records.jsonl", records)
        (tmp_path / "chat.jinja").write_text(template)
        data = {"train": records, "seq_len": 512, "chat_template": tmp_path / "chat.jinja", **data}
        return {"model.source": "tiny", **{f"data.{name}": value for name, value in data.items()}}

    return create_settings


@pytest.fixture
def show_documents(create_settings):
    def show_documents(*arguments, **data):
        sample = shardwright.prepare(create_settings(*arguments, **data), show=0).sample
        return sorted(line for line in sample.splitlines() if not line.startswith("--- document"))

    return show_documents


CONVERSIONS = {
    "history": (
        {**PAIR, "system": "s", "history": [["h", "b"]]},
        TEMPLATE,
        "<system>s<e><user>h<e><assistant>⟦b<e>⟧<user>q<e><assistant>⟦a<e>⟧",
    ),
    "legacy function_call": (
        {
            "functions": [{"name": "add"}],
            "messages": [
                make_user(),
                make_assistant(None, function_call={"name": "add", "arguments": '{"x":1}'}),
                {"role": "function", "name": "add", "content": "2"},
                make_assistant(),
            ],
        },
        TEMPLATE,
        '[{"type": "function", "function": {"name": "add"}}]' + TOOL_SAMPLE,
    ),
    "ShareGPT function_call": (
        {
            "conversations": [
                {"from": "human", "value": "q", "weight": 0.0},
                {"from": "function_call", "value": '{"name": "add", "arguments": {"x": 1}}'},
                {"from": "observation", "value": "2"},
                {"from": "gpt", "value": "a", "weight": 1.0},
            ]
        },
        TEMPLATE,
        TOOL_SAMPLE,
    ),
    "text arguments for a template that concatenates": (
        {"messages": [make_user(), make_assistant("", tool_calls=[create_call('{"x":1}')])]},
        TEMPLATE.replace("arguments | tojson", "arguments + ''"),
        '<user>q<e><assistant>⟦add{"x":1}<e>⟧',
    ),
    "object arguments for a template that concatenates": (
        {"messages": [make_user(), make_assistant("", tool_calls=[create_call({"x": 1})])]},
        TEMPLATE.replace("arguments | tojson", "arguments + ''"),
        f"<user>q<e><assistant>⟦{CALL_TEXT}<e>⟧",
    ),
    "null argument": (
        {"messages": [make_user(), make_assistant("", tool_calls=[create_call({"x": None})])]},
        TEMPLATE,
        '<user>q<e><assistant>⟦add{"x": null}<e>⟧',
    ),
    "calls that are written only without content": (
        {"messages": [make_user(), make_assistant("", tool_calls=[create_call({"x": 1})])]},
        create_template(
            f"{{% if m.content is string %}}{{{{ m.content }}}}{{% else %}}{BODY}{{% endif %}}"
        ),
        f"<user>q<e><assistant>⟦{CALL_TEXT}<e>⟧",
    ),
    "object as a tool result": (
        {"messages": [make_user(), TOOL_RESULT | {"content": {"sum": 2}}, make_assistant()]},
        create_template("{{ m.content if m.content is string else m.content | list | first }}"),
        '<user>q<e><tool>{"sum": 2}<e><assistant>⟦a<e>⟧',
    ),
    "tools as JSON text": (
        {"messages": EXCHANGE, "tools": ['{"name": "add", "default": null}']},
        TEMPLATE,
        '[{"name": "add", "default": null}]<user>q<e><assistant>⟦a<e>⟧',
    ),
    "parts for a template that takes text": (
        {
            "messages": [
                make_user([{"type": "text", "text": "q", "image": None}]),
                make_assistant(
                    [{"type": "thinking", "thinking": "r"}, {"type": "text", "text": "a"}]
                ),
            ]
        },
        TEMPLATE,
        "<user>q<e><assistant>⟦(r)a<e>⟧",
    ),
    "parts for a template that takes them": (
        {
            "messages": [
                make_user(),
                make_assistant([{"type": "thinking", "thinking": "r"}, {"text": "a"}]),
            ]
        },
        create_template(
            "{% if m.content is string %}{{ m.content }}{% else %}"
            "{% for p in m.content %}{{ p.type }}={{ p[p.type] }};{% endfor %}{% endif %}"
        ),
        "<user>q<e><assistant>⟦thinking=r;text=a;<e>⟧",
    ),
    "parts with quotes and tags": (
        {
            "messages": [
                make_user(),
                make_assistant([{"type": "text", "text": "<think>it's</think>"}]),
            ]
        },
        TEMPLATE,
        "<user>q<e><assistant>⟦<think>it's</think><e>⟧",
    ),
    "content that the template inspects": (
        {"messages": [make_user("q!"), make_assistant("a!"), make_user(), make_assistant()]},
        create_template("{{ m.content | upper }}{{ '.' if not m.content.endswith('!') }}"),
        "<user>Q!<e><assistant>⟦A!<e>⟧<user>Q.<e><assistant>⟦A.<e>⟧",
    ),
    "role that the template names": (
        {"messages": [make_user(), {"role": "context", "content": "c"}, make_assistant()]},
        create_template("{{ '!' if m.role == 'context' }}{{ m.content }}"),
        "<user>q<e><context>!c<e><assistant>⟦a<e>⟧",
    ),
    "template that needs a system message": (
        {"messages": EXCHANGE, "system_prompt": "s"},
        create_template(header="{{ raise_exception('no') if messages[0].role != 'system' }}"),
        "<system>s<e><user>q<e><assistant>⟦a<e>⟧",
    ),
    "role tag that ends a turn": (
        {"messages": [*EXCHANGE, *EXCHANGE, make_user("")]},
        TEMPLATE.replace("<e>", ""),
        "<user>q<assistant>⟦a<user>⟧q<assistant>⟦a<user>⟧",
    ),
    "masked answers": (
        {
            "messages": [
                make_user(),
                make_assistant(train=False),
                make_user(),
                make_assistant(masked=True),
                *EXCHANGE,
            ]
        },
        TEMPLATE,
        "<user>q<e><assistant>a<e>" * 2 + "<user>q<e><assistant>⟦a<e>⟧",
    ),
    "float completion": ({**PAIR, "completion": 2.5}, TEMPLATE, "<user>q<e><assistant>⟦2.5<e>⟧"),
    "metadata": (
        {**PAIR, "id": 7, "url": "x", "score": 0.2, "label": "math", "weight": 1, "images": []},
        TEMPLATE,
        "<user>q<e><assistant>⟦a<e>⟧",
    ),
    "completion_mask": (
        {"input_ids": [64, 65, 66, 67], "completion_mask": [0, 1, 1, 1], "loss_mask": [1, 1, 0, 1]},
        TEMPLATE,
        "a⟦b⟧c⟦d⟧",
    ),
    "assistant_masks with padding": (
        {
            "input_ids": [0, 64, 65, 66],
            "attention_mask": [0, 1, 1, 1],
            "position_ids": [0, 0, 1, 2],
            "assistant_masks": [False, False, False, True],
        },
        TEMPLATE,
        "ab⟦c⟧",
    ),
}


@pytest.mark.parametrize("name", CONVERSIONS)
def test_a_record_is_rendered_completely(show_documents, name):
    record, template, expected = CONVERSIONS[name]
    assert show_documents([record], template) == [expected]


CALL = make_assistant("", tool_calls=[create_call({"x": 1}), create_call({"y": 2}, "sub")])
IMAGE_PART = {"type": "image_url", "image_url": {"url": "cat.png"}}
DEEP_LIST = json.loads("[" * 1100 + "]" * 1100)
REFUSALS = [
    ({"messages": [make_user(), CALL]}, CONTENT_ONLY, "not write tool_calls of message 2"),
    (
        {"messages": [make_user(), CALL]},
        TEMPLATE.replace("m.tool_calls", "(m.tool_calls or [])[:1]"),
        "tool_calls",
    ),
    ({"messages": [make_user(), CALL]}, TEMPLATE.replace("arguments |", "name |"), "tool_calls"),
    (
        {"messages": [make_user(), TOOL_RESULT, make_assistant()]},
        create_template("{{ m.content if m.role != 'tool' }}"),
        r"content of message 2 \(tool\)",
    ),
    (
        {"messages": [make_user("qq"), make_assistant()]},
        create_template("{{ m.content[:1] }}"),
        "message 1",
    ),
    (
        {"messages": [make_user(), make_assistant(thinking="r")]},
        CONTENT_ONLY,
        "reasoning of message 2",
    ),
    ({**PAIR, "completion": "<think>r</think>a"}, STRIPS_REASONING, "reasoning of message 2"),
    ({**PAIR, "tools": [create_tool("add", "x")]}, CONTENT_ONLY, "the record's tools"),
    ({**PAIR, "documents": [{"text": "d"}]}, TEMPLATE, "the record's documents"),
    ({**PAIR, "chat_template_kwargs": {"chat_template": "x"}}, TEMPLATE, "set 'chat_template'"),
    (
        {"messages": [{"role": "system", "content": "s"}, *EXCHANGE], "system": "t"},
        TEMPLATE,
        "'system'",
    ),
    ({"messages": [make_user([IMAGE_PART]), make_assistant()]}, TEMPLATE, "'image_url'"),
    ({"messages": [make_user(images=["cat.png"]), make_assistant()]}, TEMPLATE, "'images'"),
    ({"messages": [make_user(), make_assistant(weight=0.5)]}, TEMPLATE, "'weight' must be 0 or 1"),
    (
        {"messages": [make_user(train=True), make_assistant()]},
        TEMPLATE,
        "'train' makes it a target",
    ),
    (
        {"messages": [make_user(), make_assistant([{"type": "tool_use", "name": "add"}])]},
        TEMPLATE,
        "content of message 2",
    ),
    (
        {"messages": [make_user(), make_assistant("", tool_calls=[create_call(DEEP_LIST)])]},
        TEMPLATE,
        "(deeply|recursion)",
    ),
    ({"messages": EXCHANGE, "completion": "other"}, TEMPLATE, "'completion'"),
    ({"input_ids": [1, 2], "attention_mask": [1, 2]}, TEMPLATE, "only 0 and 1"),
    ({"input_ids": [1, 2], "completion_mask": [1]}, TEMPLATE, "1 completion_mask for 2"),
]


@pytest.mark.parametrize(("record", "template", "message"), REFUSALS, ids=range(len(REFUSALS)))
def test_a_record_that_would_lose_a_part_is_refused(show_documents, record, template, message):
    with pytest.raises(InputError, match=f"records.jsonl, line 1: .*{message}"):
        show_documents([record], template)


@pytest.mark.parametrize(
    ("record", "field", "value"),
    [
        (PAIR, "label", False),
        (PAIR, "input", "more of the prompt"),
        (PAIR, "instruction", "Translate."),
        (PAIR, "context", "A passage."),
        (PAIR, "reasoning", "Six sevens."),
        ({"messages": EXCHANGE}, "reasoning", "Six sevens."),
        ({"text": "some text"}, "messages", EXCHANGE),
        ({"text": "some text", "prompt": "q"}, "completion", "a"),
        ({"messages": EXCHANGE}, "image", "cat.png"),
        ({"messages": EXCHANGE}, "rejected", EXCHANGE),
        ({"text": "some text"}, "weight", 0.5),
        ({"input_ids": [1, 2, 3, 4]}, "position_ids", [0, 1, 0, 1]),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
@pytest.mark.parametrize("suffix", ["jsonl", "parquet", "csv"])
def test_an_unsupported_field_is_refused_by_name(
    show_documents, tmp_path, record, field, value, suffix
):
    frame, path = pd.DataFrame([record | {field: value}]), tmp_path / f"table.{suffix}"
    if suffix == "jsonl":
        frame.to_json(path, orient="records", lines=True)
    else:
        getattr(frame, f"to_{suffix}")(path, index=False)
    with pytest.raises(InputError, match=f"the field '{field}' .*data.ignore_fields"):
        show_documents(path)
    assert show_documents(path, ignore_fields=field) == show_documents([record])


def test_an_answer_is_not_trained_without_the_prompt_beside_it(show_documents):
    record = {
        "prompt": [make_user()],
        "chosen": [make_assistant()],
        "rejected": [make_assistant("b")],
    }
    with pytest.raises(InputError, match=r"'prompt' has a prompt .*data.completion_field"):
        show_documents([record], field="chosen")
    expected = show_documents([PAIR])
    assert show_documents([record], completion_field="chosen") == expected
    assert show_documents([record | {"chosen": EXCHANGE}], field="chosen") == expected


def test_a_completion_that_repeats_its_prompt_has_it_once(show_documents):
    expected = show_documents([PAIR])
    for prompt in ("q", [make_user()]):
        record = {"prompt": prompt, "chosen": EXCHANGE}
        assert show_documents([record], completion_field="chosen") == expected


THINKING_EXCHANGE = [make_user(), make_assistant(reasoning_content="r")]
EQUIVALENT_RECORDS = {
    "source columns of a pair": (PAIR | {"instruction": "q", "input": "q"}, PAIR),
    "copy of the reasoning": (
        {"messages": THINKING_EXCHANGE, "reasoning": "r"},
        {"messages": THINKING_EXCHANGE},
    ),
    "rendered text": ({"text": "q: a", "messages": EXCHANGE}, {"text": "q: a"}),
    "NaN text": ({"text": float("nan"), "messages": EXCHANGE}, PAIR),
    "null as JSON text": (
        {"messages": [make_user(tool_calls="null"), make_assistant()], "tools": "null"},
        PAIR,
    ),
    "tool_call": (
        {
            "messages": [
                make_user(),
                make_assistant(tool_call={"name": "add", "arguments": {"x": 1}}),
            ]
        },
        {"messages": [make_user(), make_assistant(tool_calls=[create_call({"x": 1})])]},
    ),
    **{
        name: (
            {"messages": [make_user(), make_assistant(**{name: value})]},
            {"messages": THINKING_EXCHANGE},
        )
        for name, value in {
            "thought": "r",
            "reasoning_details": [{"type": "reasoning.text", "text": "r", "format": "unknown"}],
            "thinking_blocks": [{"type": "thinking", "thinking": "r", "signature": "abc"}],
        }.items()
    },
}


@pytest.mark.parametrize(
    ("record", "equivalent"), EQUIVALENT_RECORDS.values(), ids=list(EQUIVALENT_RECORDS)
)
def test_equivalent_records_give_the_same_sample(show_documents, record, equivalent):
    assert show_documents([record]) == show_documents([equivalent])


def test_a_tool_plan_that_the_template_omits_is_refused(show_documents):
    with pytest.raises(InputError, match="does not write tool_plan of message 2"):
        show_documents([{"messages": [make_user(), make_assistant(tool_plan="First add.")]}])


def test_the_export_stops_at_the_end_of_a_tool_call(create_settings):
    template = TEMPLATE.replace("<e>", "{{ '<call>' if m.tool_calls else '<e>' }}")
    job = harness.prepare_job(
        create_settings([PAIR] * 64, template, add_tokens=["<e>", "<call>"], seq_len=32)
    )
    stop_ids = json.loads(job.model.files["generation_config.json"])["eos_token_id"]
    assert job.model.tokenizer.load_encoder().hf_tokenizer.decode(stop_ids[-2:]) == "<e><call>"


def test_selecting_the_chosen_answer_permits_a_rejected_one(show_documents):
    record = {"prompt": "q", "chosen": "a", "rejected": "b"}
    assert show_documents([record], completion_field="chosen") == show_documents([PAIR])


def test_an_absent_prompt_field_is_empty(show_documents, capsys):
    records = [
        {"instruction": "q", "output": "a"},
        {"instruction": "q", "input": "", "output": "a"},
    ]
    fields = {"prompt_field": ["instruction", "input", "contxt"], "completion_field": "output"}
    assert show_documents(records, **fields) == show_documents([PAIR]) * 2
    output = capsys.readouterr().out
    assert "names 'contxt'" in output and "names 'input'" not in output


def test_omitted_reasoning_of_earlier_turns_is_counted(show_documents, capsys):
    messages = [make_user(), make_assistant("<think>r</think>a")] * 2 + EXCHANGE
    expected = "<user>q<e><assistant>⟦a<e>⟧" * 3
    assert show_documents([{"messages": messages}], STRIPS_REASONING) == [expected]
    assert "reasoning of 2 earlier turns" in capsys.readouterr().out


def test_a_last_answer_without_a_stop_token_is_counted(show_documents, capsys):
    assert show_documents([PAIR], TEMPLATE.replace("<e>", "")) == ["<user>q<assistant>⟦a⟧"]
    assert "no stop token after the last answer of 1 conversation" in capsys.readouterr().out


@pytest.mark.parametrize("writer", ["parquet", "csv", "csv from parquet", "jsonl from parquet"])
def test_a_table_gives_the_same_conversations_as_jsonl(show_documents, tmp_path, writer):
    records = [
        {
            "messages": [
                make_user("it's {'a': 1} {\"b\": array(2)}"),
                make_assistant("", tool_calls=[create_call({parameter: "1"}, name)]),
                TOOL_RESULT,
                make_assistant(),
            ],
            "tools": [create_tool(name, parameter)],
        }
        for name, parameter in (("add", "x"), ("sub", "y"))
    ]
    path = tmp_path / "table.parquet"
    pq.write_table(pa.Table.from_pylist(records), path)
    if writer == "jsonl from parquet":
        path = harness.write_jsonl(tmp_path / "table.jsonl", pq.read_table(path).to_pylist())
    elif writer != "parquet":
        frame = pd.DataFrame(records) if writer == "csv" else pd.read_parquet(path)
        frame.to_csv(path := tmp_path / "table.csv")
    assert show_documents(path) == show_documents(records)


def test_a_python_literal_is_not_evaluated(show_documents, tmp_path):
    marker = tmp_path / "created"
    pd.DataFrame([{"messages": f"[open({str(marker)!r}, 'w')]"}]).to_csv(tmp_path / "table.csv")
    with pytest.raises(InputError, match="must be a list of messages"):
        show_documents(tmp_path / "table.csv")
    assert not marker.exists()


def test_template_kwargs_are_read_from_settings_flags_and_records(
    create_settings, show_documents, tmp_path, capsys
):
    template = create_template(header="{{ think }},{{ style.tone }}")
    kwargs = {"think": False, "style": {"tone": "dry"}}
    records = [PAIR, PAIR | {"chat_template_kwargs": {"think": True, "style": None}}]
    documents = show_documents(records, template, chat_template_kwargs=kwargs)
    assert [document.partition("<")[0] for document in documents] == ["False,dry", "True,dry"]

    path = tmp_path / "run.toml"
    path.write_text(format_toml(load_settings(create_settings(records, template), {})))
    flag = ["--data.chat-template-kwargs", '{"think": false, "style": {"tone": "wet"}}']
    assert main(["prepare", str(path), "--show", *flag]) == 0
    assert "False,wet<user>" in capsys.readouterr().out
    path.write_text(path.read_text() + '[data.chat_template_kwargs]\nstyle.tone = "flat"\n')
    assert "True,flat<user>" in shardwright.prepare(path, show=0).sample
    for value in ("think=false", '{"think": null}', "[1]"):
        with pytest.raises(InputError, match=r"data\.chat_template_kwargs"):
            load_settings({"data.chat_template_kwargs": value}, {})


def test_named_templates_and_kwargs_persist_in_resume_and_export(
    create_settings, tmp_path, monkeypatch
):
    source = harness.make_model(tmp_path / "model", vocab_size=257, eos_token_id=256)
    for name, content in find_tokenizer("", "bytes").files.items():
        (source / name).write_bytes(content)
    tokenizer = AutoTokenizer.from_pretrained(source)
    tokenizer.chat_template = {"default": CONTENT_ONLY, "tool_use": "{{ think }}" + TEMPLATE}
    tokenizer.save_pretrained(source)
    tools, kwargs = [{"name": "add"}], {"think": False}
    settings = create_settings([PAIR | {"tools": tools}], seq_len=64, chat_template_kwargs=kwargs)
    del settings["data.chat_template"]
    run_settings = {"run.dir": tmp_path / "run"}
    settings |= run_settings | {"model.source": source, "train.steps": 1}
    for name, value in {"RANK": "0", "WORLD_SIZE": "1", "GLOO_SOCKET_IFNAME": "lo"}.items():
        monkeypatch.setenv(name, value)
    with join_world(TrainSettings(device="cpu"), (tmp_path / "rendezvous").as_uri()) as world:
        harness.run_training(world, settings)

    expected = tokenizer.apply_chat_template(EXCHANGE, tools=tools, return_dict=False, **kwargs)
    resumed = harness.prepare_job(run_settings)
    rows = resumed.samples["train"].read_rows([0], 1)
    assert np.array_equal(rows.tokens[0, : rows.lengths[0]], expected)
    saved = tomllib.loads(format_toml(resumed.settings))
    assert json.dumps(saved["data"]["chat_template_kwargs"]) == json.dumps(kwargs)
    with pytest.raises(InputError, match=r"cannot resume .*data\.chat_template_kwargs"):
        harness.prepare_job(run_settings | {"data.chat_template_kwargs": {"think": True}})
    exported = AutoTokenizer.from_pretrained(shardwright.export(tmp_path / "run", tmp_path / "out"))
    assert exported.chat_template == tokenizer.chat_template
    other_job = harness.prepare_job(create_settings([PAIR], chat_template=source))
    other_tokenizer = other_job.model.tokenizer.load_encoder().hf_tokenizer
    assert other_tokenizer.chat_template == tokenizer.chat_template


def test_a_sentencepiece_model_loads_without_tokenizer_json(tmp_path):
    import sentencepiece

    text = "tin and zinc are metals"
    with (tmp_path / "tokenizer.model").open("wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter([text] * 9),
            model_writer=file,
            model_type="bpe",
            vocab_size=24,
            minloglevel=2,
        )
    (tmp_path / "tokenizer_config.json").write_text('{"tokenizer_class": "LlamaTokenizer"}')
    expected = sentencepiece.SentencePieceProcessor(str(tmp_path / "tokenizer.model")).encode(text)
    assert find_tokenizer("", str(tmp_path)).load_encoder().encode_ids([text]) == [expected]


def test_the_chat_modules_do_not_import_torch():
    code = "import sys, shardwright.data.vocabulary; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
