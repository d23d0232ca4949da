"""Conversations: their targets, their packing, and the tokens and template that go with them."""

import json
import random

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig

import shardwright
from shardwright import InputError
from shardwright.data import views
from shardwright.data.tokenizer import find_tokenizer
from shardwright.parallel.world import join_world
from shardwright.settings.schema import TrainSettings
from tests.data.support import make_tokenizer
from tests.support import harness

PROMPT = "{% if add_generation_prompt %}<s>assistant\n{% endif %}"
CHATML = "{% for m in messages %}<s>{{ m.role }}\n{{ m.content }}<e>\n{% endfor %}" + PROMPT
# Each template, with the expected targets for the two answers in MESSAGES.
TEMPLATES = {
    "plain": (CHATML, ["same<e>", "same<e>"]),
    "markers": (
        CHATML.replace("{{ m.content }}", "{% generation %}{{ m.content }}{% endgeneration %}"),
        ["same<e>", "same<e>"],
    ),
    "no generation prompt": (CHATML.removesuffix(PROMPT), ["same<e>", "same<e>"]),
    "reasoning in the last turn only": (
        CHATML.replace("{{ m.c", "{{ '(hm)' if loop.last and m.role == 'assistant' }}{{ m.c"),
        ["same<e>", "(hm)same<e>"],
    ),
    "EOS after the conversation": (
        CHATML.replace("{% endif %}", "{% else %}<|endoftext|>{% endif %}"),
        ["same<e>", "same<e>"],
    ),
    "generation prompt longer than the header": (
        CHATML.replace("assistant\n", "assistant\n(hm)"),
        ["same<e>", "same<e>"],
    ),
    "brackets": (
        "<s>{% for m in messages %}{{ '[I] ' + m.content + ' [/I]' if m.role == 'user' "
        "else m.content + ' <e>' }}{% endfor %}",
        ["same <e>", "same <e>"],
    ),
}
MESSAGES = [{"role": role, "content": "same"} for role in ("user", "assistant") * 2]


@pytest.fixture
def create_settings(tmp_path):
    def create_settings(records, template=CHATML, **data):
        defaults = {"train": harness.write_jsonl(tmp_path / "a.jsonl", records), "seq_len": 200}
        if template:
            (tmp_path / "chat.jinja").write_text(template)
            defaults |= {"chat_template": tmp_path / "chat.jinja", "add_tokens": ["<s>", "<e>"]}
        data = {f"data.{name}": value for name, value in (defaults | data).items()}
        return {"model.source": "tiny", "run.dir": tmp_path / "run", **data}

    return create_settings


def read_targets(settings):
    """Return the target spans of the first sample, which `prepare` shows between ⟦ and ⟧."""
    sample = shardwright.prepare(settings, show=0).sample
    return [part.partition("⟧")[0] for part in sample.split("⟦")[1:]]


@pytest.mark.parametrize("name", TEMPLATES)
def test_ids_match_the_template_and_targets_are_the_answers(create_settings, name):
    template, answers = TEMPLATES[name]
    names = {"user": "human", "assistant": "gpt"}
    sharegpt_messages = [
        {"from": names[message["role"]], "value": message["content"]} for message in MESSAGES
    ]
    settings = create_settings(
        [{"messages": MESSAGES}, {"conversations": sharegpt_messages}], template
    )
    assert read_targets(settings) == answers * 2
    job = harness.prepare_job(settings)
    hf_tokenizer = job.model.tokenizer.load_encoder().hf_tokenizer
    rows = job.samples["train"].read_rows([0], 1)
    ids = hf_tokenizer.apply_chat_template(MESSAGES, return_dict=False)
    assert rows.tokens[0, : rows.lengths[0]].tolist() == ids * 2
    stop_ids = json.loads(job.model.files["generation_config.json"])["eos_token_id"]
    assert hf_tokenizer.convert_ids_to_tokens(stop_ids) == ["<|endoftext|>", "<e>"]


def test_content_parts_weights_and_tool_calls_are_supported(create_settings):
    template = CHATML.replace(
        "<e>", "{{ m.tool_calls[0].function.arguments.x if m.tool_calls }}<e>"
    )
    messages = [
        {"role": "User", "content": [{"type": "text", "text": "q"}]},
        {"role": "assistant", "content": "an example", "weight": 0},
        {"role": "assistant", "tool_calls": [{"function": {"arguments": '{"x": "call"}'}}]},
        {"role": "tool", "content": "result"},
        {"role": "assistant", "content": "a <e> b", "tool_calls": None},
    ]
    records = [{"messages": json.dumps(messages)}, {"messages": MESSAGES[:1]}, {"messages": None}]
    assert read_targets(create_settings(records, template)) == ["call<e>", "a <e> b<e>"]


def test_a_bos_token_from_the_template_is_not_added_again(create_settings, tmp_path):
    tokenizer_directory = make_tokenizer(
        tmp_path / "tokenizer", "sentencepiece"
    )  # it pads with </s>
    template = "<s>{% for m in messages %}{{ m.content }}{{ '</s>' if loop.index > 1 }}{% endfor %}"
    pairs = [{"prompt": "the ", "completion": answer} for answer in ("cat", "cat 1234 the cat")]
    job = harness.prepare_job(create_settings(pairs, template, tokenizer=tokenizer_directory))
    rows = job.samples["train"].read_rows([0], 2)
    assert (rows.tokens[0, : rows.lengths[0]] == 0).sum() == (rows.targets == 1).sum() == 2
    assert (rows.targets[0, rows.lengths[0] :] == -100).all()


def test_the_tokens_do_not_depend_on_the_date(create_settings):
    settings = create_settings([{"messages": MESSAGES}], "{{ strftime_now('%Y-%m-%d') }}" + CHATML)
    assert "2024-07-26" in shardwright.prepare(settings, show=0).sample


def test_prompt_completion_pairs_are_rendered_with_and_without_a_template(create_settings):
    record = {"text": "not this", "q": "1+1", "hint": "", "A": 2}
    fields = {"prompt_field": ["q", "hint"], "completion_field": "a"}
    sample = shardwright.prepare(create_settings([record], **fields), show=0).sample
    assert sample.endswith("<s>user\n1+1<e>\n<s>assistant\n⟦2<e>⟧\n")
    without_template = shardwright.prepare(
        create_settings([{"prompt": "1+1=", "completion": "2"}], None), show=0
    )
    assert without_template.sample.endswith("\n1+1=⟦2<|endoftext|>⟧")
    assert read_targets(
        create_settings([{"prompt": MESSAGES[:3], "completion": MESSAGES[3:]}])
    ) == ["same<e>"]


@pytest.mark.parametrize("name", ["field", "completion_field"])
def test_a_misspelled_field_logs_a_warning(create_settings, capsys, name):
    record = {"prompt": "a", "chosen": MESSAGES, "messages": MESSAGES}
    for value in ("choosen", "chosen"):
        shardwright.prepare(create_settings([record], **{name: value}))
        assert (f"data.{name} has no effect" in capsys.readouterr().out) == (value == "choosen")


@pytest.mark.parametrize(
    ("record", "template", "message"),
    [
        ({"messages": [{"role": "robot", "content": "a"}]}, CHATML, "has the role 'robot'"),
        ({"messages": ["a"]}, CHATML, "item 1 has neither role and content"),
        ({"messages": MESSAGES * 251}, CHATML, "1,004 messages are over the limit"),
        ({"messages": [{"role": "gpt", "tool_calls": [{}]}]}, CHATML, "not write tool_calls"),
        ({"text": "a"}, CHATML, "packed in different ways"),
        ({"messages": MESSAGES}, None, "needs a chat template"),
        (
            {"messages": MESSAGES},
            "{{ raise_exception('no') if messages[2] }}" + CHATML,
            "fails: no",
        ),
        ({"messages": MESSAGES}, "{{ ''.__class__.x if messages[2] }}" + CHATML, "fails: .*unsafe"),
    ],
    ids=range(8),
)
def test_a_bad_conversation_is_reported_with_its_line(create_settings, record, template, message):
    with pytest.raises(InputError, match=f"a.jsonl, line 2: .*{message}"):
        harness.prepare_job(create_settings([{"prompt": "a", "completion": "b"}, record], template))


def test_conversations_are_packed_unsplit_and_with_little_padding(create_settings, monkeypatch):
    monkeypatch.setattr(views, "WINDOW_DOCUMENTS", 700)
    generator = random.Random(0)
    sizes = [(int(generator.gammavariate(9, 20)), generator.randint(1, 60)) for _ in range(1300)]
    pairs = [
        {"prompt": "p" * (prompt_length + 1), "completion": "c" * completion_length}
        for prompt_length, completion_length in sizes
    ]
    samples = harness.prepare_job(create_settings(pairs, None, seq_len=2048)).samples["train"]
    count = samples.samples_per_epoch
    epochs = [samples.read_rows(range(first, first + count), count) for first in (0, count)]
    assert not np.array_equal(epochs[0].tokens, epochs[1].tokens)
    for rows in epochs:
        is_token = np.arange(2048) < rows.lengths[:, None]
        target_masks = np.split(
            rows.targets[is_token] >= 0, np.flatnonzero(rows.positions[is_token] == 0)[1:]
        )
        assert sorted((len(mask), mask.sum()) for mask in target_masks) == sorted(
            (prompt_length + completion_length + 2, completion_length + 1)
            for prompt_length, completion_length in sizes
        )
        assert is_token.mean() > 0.98
    assert (samples.with_seq_len(16).read_rows(range(count), count).targets >= 0).any(1).all()


def test_long_conversations_are_refused_dropped_or_truncated(create_settings, capsys):
    pairs = [
        {"prompt": "p" * prompt_length, "completion": "c" * completion_length}
        for prompt_length, completion_length in ((4, 3), (5, 9), (20, 1))
    ]
    with pytest.raises(InputError, match=r"2 of 3 conversations are longer .* the longest 22"):
        harness.prepare_job(create_settings(pairs, None, seq_len=8))
    assert shardwright.prepare(create_settings(pairs, None, seq_len=8, too_long="drop")).tokens == 8
    assert "dropped 2 conversations" in capsys.readouterr().out
    assert shardwright.prepare(create_settings(pairs, None, seq_len=8, too_long="cut")).tokens == 16
    output = capsys.readouterr().out
    assert "dropped 1 conversation" in output and "cut 1 conversation" in output


def test_added_tokens_and_the_template_persist_in_resume_and_export(
    create_settings, tmp_path, monkeypatch
):
    source = harness.make_model(tmp_path / "model", vocab_size=257, eos_token_id=256)
    for name, content in find_tokenizer("", "bytes").files.items():
        (source / name).write_bytes(content)
    run_settings = {"run.dir": tmp_path / "run"}
    settings = create_settings([{"messages": MESSAGES}], seq_len=64) | {"model.source": source}
    job = harness.prepare_job(settings)
    encode_original = AutoTokenizer.from_pretrained(source).encode
    assert job.model.added_tokens == {
        257: tuple(encode_original("<s>")),
        258: tuple(encode_original("<e>")),
    }
    for name, value in {"RANK": "0", "WORLD_SIZE": "1", "GLOO_SOCKET_IFNAME": "lo"}.items():
        monkeypatch.setenv(name, value)
    with join_world(TrainSettings(device="cpu"), (tmp_path / "rendezvous").as_uri()) as world:
        harness.run_training(world, settings | {"optim.lr": 0, "train.steps": 1})

    (tmp_path / "chat.jinja").write_text(CHATML + " ")
    with pytest.raises(InputError, match="cannot resume"):
        harness.prepare_job(settings)
    (tmp_path / "chat.jinja").unlink()
    branch = {"run.from": tmp_path / "run", "run.dir": tmp_path / "branch"}
    for later_settings in (run_settings, run_settings | {"model.source": source}, branch):
        model = harness.prepare_job(later_settings).model
        assert model.added_tokens == job.model.added_tokens
        assert model.config.added_token_ids == (257, 258)
        assert (model.files, model.config.vocab_size) == (job.model.files, 259)

    export_directory = shardwright.export(tmp_path / "run", tmp_path / "out", dtype="float32")
    exported = AutoTokenizer.from_pretrained(export_directory)
    ids = exported.apply_chat_template(MESSAGES[:1], return_dict=False)
    assert ids == [257, *encode_original("user\nsame"), 258, *encode_original("\n")]
    assert exported.decode(ids, skip_special_tokens=True) == "user\nsame\n"
    assert GenerationConfig.from_pretrained(export_directory).eos_token_id == [256, 258]
    head_weight = AutoModelForCausalLM.from_pretrained(export_directory).lm_head.weight
    torch.testing.assert_close(head_weight[258], head_weight[encode_original("<e>")].mean(0))
