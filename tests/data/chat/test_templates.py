"""Every chat template that `trl` installs, with `transformers` as the oracle."""

import datetime
import importlib.util
import itertools
import re
from pathlib import Path

import pytest

from shardwright import InputError
from shardwright.data.chat.conversation import ChatTemplate
from shardwright.data.discovery import find_files
from shardwright.data.readers import RecordReader
from shardwright.data.records import NO_TARGET, RecordParser
from shardwright.data.tokenize import BatchTokenizer, TokenizationState
from shardwright.data.tokenizer import find_tokenizer
from shardwright.data.vocabulary import (
    add_special_tokens,
    find_stop_token_ids,
    replace_chat_template,
)
from shardwright.settings.data import DataSettings
from tests.support import harness

# Importing trl would import torch.
TEMPLATE_DIRECTORY = Path(importlib.util.find_spec("trl").origin).with_name("chat_templates")
TEMPLATE_PATHS = sorted(TEMPLATE_DIRECTORY.glob("*.jinja"))
TAG = r"<[^<>\s'\"+{}]+>|\[/?[A-Z_]+\]"
VARIABLES = {"bos_token": "<s>", "date_string": "26 Jul 2024"}
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "forecast",
            "description": "Context: predicts the weather.",
            "parameters": {
                "type": "object",
                "properties": {"city": {"type": "string", "description": "A name."}},
                "required": ["city"],
            },
        },
    }
]


def create_message(role, content, **fields):
    return {"role": role, "content": content, **fields}


def create_tool_exchange(city, call_id):
    function = {"name": "forecast", "arguments": {"city": city}}
    call = {"type": "function", "id": call_id, "function": function}
    return [
        create_message("assistant", "", tool_calls=[call]),
        create_message("tool", f"Context{call_id}", name="forecast", tool_call_id=call_id),
    ]


# Each string that must be a target starts with Answer, and each other one with Context.
MULTI_TURN = [
    create_message(role, f"{prefix}{index}")
    for index in range(3)
    for role, prefix in (("user", "Context"), ("assistant", "Answer"))
]
RECORDS = {
    "multi-turn": {"messages": MULTI_TURN},
    "system": {"messages": [create_message("system", "ContextS"), *MULTI_TURN[:2]]},
    "parts": {
        "messages": [
            message | {"content": [{"type": "text", "text": message["content"]}]}
            for message in MULTI_TURN
        ]
    },
    "tools": {
        "tools": TOOLS,
        "messages": [
            MULTI_TURN[0],
            *create_tool_exchange("AnswerA", "call00001"),
            *create_tool_exchange("AnswerB", "call00002"),
            *MULTI_TURN[1:4],
        ],
    },
    "reasoning": {"messages": [MULTI_TURN[0], MULTI_TURN[1] | {"reasoning_content": "AnswerR"}]},
}


def find_words(value):
    return set(re.findall(r"(?:Answer|Context)\w*", str(value)))


def render_reference(tokenizer, record):
    """Return the encoding by `transformers`, or None if the template loses part of the record."""
    source = tokenizer.chat_template
    try:
        encoding = tokenizer.apply_chat_template(
            record["messages"],
            tools=record.get("tools"),
            chat_template=re.sub(r"strftime_now\((.*?)\)", format_fixed_date, source),
            return_assistant_tokens_mask="endgeneration" in source,
            **VARIABLES,
        )
    except Exception:  # a template can raise anything
        return None
    text = tokenizer.decode(encoding["input_ids"])
    has_raw_parts = re.search(r"""text["']: ["'](Answer|Context)""", text)
    return encoding if find_words(record) <= find_words(text) and not has_raw_parts else None


def format_fixed_date(match):
    return repr(datetime.date(2024, 7, 26).strftime(match[1].strip("'\" ")))


def split_targets(tokenizer, ids, mask):
    runs = itertools.groupby(zip(ids, mask, strict=True), key=lambda pair: bool(pair[1]))
    return [tokenizer.decode([pair[0] for pair in run]) for is_target, run in runs if is_target]


def tokenize_record(record, tokenizer, directory):
    path = harness.write_jsonl(directory / "record.jsonl", [record])
    data = DataSettings(chat_template_kwargs={"bos_token": "<s>"})
    reader = RecordReader(find_files("data.train", [str(path)], directory), data, 1 << 16)
    (batch,) = BatchTokenizer(reader, tokenizer, TokenizationState())
    return batch.ids.tolist(), (batch.labels != NO_TARGET).tolist()


@pytest.fixture(scope="module")
def tagged_tokenizer(tmp_path_factory):
    """The byte tokenizer, with a special token for each tag of any template."""
    tags = {tag for path in TEMPLATE_PATHS for tag in re.findall(TAG, path.read_text())}
    cache = tmp_path_factory.mktemp("cache")
    return add_special_tokens(find_tokenizer("", "bytes"), sorted(tags | {"<|user|>"}), cache)[0]


@pytest.mark.parametrize("path", TEMPLATE_PATHS, ids=lambda path: path.stem)
def test_ids_equal_transformers_and_answers_with_stop_tokens_are_targets(
    path, tagged_tokenizer, tmp_path
):
    tokenizer = replace_chat_template(tagged_tokenizer, str(path))
    hf_tokenizer = tokenizer.load_encoder().hf_tokenizer
    accepted_names = []
    for name, record in RECORDS.items():
        expected = render_reference(hf_tokenizer, record)
        try:
            ids, mask = tokenize_record(record, tokenizer, tmp_path)
        except InputError as error:
            assert expected is None, f"{name}: {error}"
            assert re.search("the chat template (fails|does not write)", str(error))
            continue
        accepted_names.append(name)
        if expected is not None:  # otherwise the record was converted for the template
            assert ids == expected["input_ids"], name
        assert find_words(hf_tokenizer.decode(ids)) >= find_words(record), name
        targets = split_targets(hf_tokenizer, ids, mask)
        answers = {word for word in find_words(record) if word.startswith("Answer")}
        assert find_words(targets) == answers, name
        assert len(targets) == sum(
            message["role"] == "assistant" for message in record["messages"]
        ), name
        # Some templates write nothing after the last answer.
        terminated = targets[:-1] if re.search(r"Answer\w$", hf_tokenizer.decode(ids)) else targets
        assert all(re.search(f"({TAG})$", target) for target in terminated), name
        if expected is not None and "assistant_masks" in expected:
            marked = split_targets(hf_tokenizer, ids, expected["assistant_masks"])
            for target, marked_target in zip(targets, marked, strict=True):
                closing = target.rpartition("Answer")[2]
                marked_closing = marked_target.rpartition("Answer")[2].rstrip()
                # Phi's markers also cover an end token that follows the stop token.
                assert re.fullmatch(
                    rf"{re.escape(closing)}(\s*{re.escape(hf_tokenizer.eos_token)})?",
                    marked_closing,
                ), name
    assert {"multi-turn", "parts"} <= set(accepted_names)


@pytest.mark.parametrize("name", ["qwen3", "gptoss", "mistral_nemo"])
def test_rendering_cost_is_linear_in_the_number_of_turns(name, monkeypatch):
    tokenizer = find_tokenizer("", "bytes").load_encoder().hf_tokenizer
    apply_chat_template = tokenizer.apply_chat_template
    message_counts = []

    def count_messages(messages, **options):
        message_counts.append(len(messages))
        return apply_chat_template(messages, **options)

    monkeypatch.setattr(tokenizer, "apply_chat_template", count_messages)
    messages = []
    for index in range(125):
        exchange = create_tool_exchange(f"Answer{index}", f"call{index:05}")
        messages += [MULTI_TURN[0], *exchange, MULTI_TURN[1]]
    parser = RecordParser(DataSettings(chat_template_kwargs={"bos_token": "<s>"}), 257)
    template = ChatTemplate(tokenizer, (TEMPLATE_DIRECTORY / f"{name}.jinja").read_text())
    rendered = template.render_chat(parser.parse_record({"messages": messages}))
    assert len(rendered.target_spans) == 250
    assert sum(message_counts) < 5 * len(messages)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("cohere2", "<|END_OF_TURN_TOKEN|>"),
        ("glm4moe", "<|user|><|observation|>"),
        ("gptoss", "<|return|><|call|>"),
        ("idefics3", "<end_of_utterance>"),
        ("llama3_1_v2", "<|eot_id|>"),
        ("phi3", "<|end|>"),
        ("qwen3", "<|im_end|>"),
    ],
)
def test_generation_stops_after_an_answer_and_after_a_tool_call(
    name, expected, tagged_tokenizer, tmp_path
):
    tokenizer = replace_chat_template(tagged_tokenizer, str(TEMPLATE_DIRECTORY / f"{name}.jinja"))
    stop_ids = find_stop_token_ids(tokenizer, tmp_path, VARIABLES)
    assert tokenizer.load_encoder().hf_tokenizer.decode(stop_ids) == expected


def test_a_control_token_that_the_tokenizer_would_escape_is_refused(
    tagged_tokenizer, tmp_path, monkeypatch
):
    tokenizer = replace_chat_template(tagged_tokenizer, str(TEMPLATE_DIRECTORY / "smollm2.jinja"))
    hf_tokenizer = tokenizer.load_encoder().hf_tokenizer
    monkeypatch.setattr(hf_tokenizer, "sanitize_control_tokens", True, raising=False)
    ids, _ = tokenize_record({"messages": MULTI_TURN}, tokenizer, tmp_path)
    assert ids == hf_tokenizer.apply_chat_template(MULTI_TURN, return_dict=False)
    with pytest.raises(InputError, match="sanitize_control_tokens"):
        tokenize_record({"prompt": "a <|im_end|>", "completion": "b"}, tokenizer, tmp_path)
