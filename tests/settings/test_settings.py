"""Settings, model configs and the errors for invalid ones, all before any rank starts."""

import json
import math
import re
import subprocess
import sys
from pathlib import Path

import pytest

import shardwright
from shardwright import InputError, Settings
from shardwright.architectures.config_reader import parse_model_config
from shardwright.architectures.presets import PRESETS
from shardwright.cli.main import main
from shardwright.job.default_run_directory import compute_run_directory
from shardwright.launch.elastic import supervisor
from shardwright.layout.flops import count_sequence_flops
from shardwright.layout.hardware import Hardware, get_peak_flops
from shardwright.model.native.decoder import build_unsharded_decoder
from shardwright.optim.schedule import compute_learning_rate
from shardwright.plan.selection import choose_layout, count_training_flops
from shardwright.settings import other_trainers
from shardwright.settings.fields import get_unset_description
from shardwright.settings.load import format_toml, load_settings
from tests.support import harness

PROJECT_ROOT = harness.PROJECT_ROOT
H100 = Hardware(
    "cuda",
    "NVIDIA H100 80GB HBM3",
    80 << 30,
    1,
    supports_bf16=True,
    supports_fp8=True,
    has_compiler=True,
)
CPU = Hardware(
    "cpu", "CPU", 12 << 30, 1, supports_bf16=False, supports_fp8=False, has_compiler=True
)


@pytest.fixture
def run_invalid_command(inputs, tmp_path, monkeypatch, capsys):
    """Return a function that runs `train`, checks that it is refused, and returns the message.

    The command must exit with status 2, start no rank and create no directory.
    """
    monkeypatch.setattr(supervisor, "Supervisor", None)

    def run_command(*arguments, **changes):
        flags = {**inputs, "run.dir": tmp_path / "new" / "run", **changes}
        assert main(harness.build_command("train", *arguments, flags=flags)[3:]) == 2
        message = capsys.readouterr().err
        assert message.count("\n") == 1
        assert not (tmp_path / "new").exists()
        return message

    return run_command


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"train.global-bach": 4}, "did you mean train.global_batch"),
        ({"optim.learning-rate": 4}, "did you mean optim.lr"),
        ({"data.train": PROJECT_ROOT / "pyproject.toml"}, "put it before the flags"),
        ({"data.train": "~nobody-here.txt"}, "no such file"),
        ({"train.lr": 4}, "did you mean optim.lr"),
        ({"train.steps": "many"}, "train.steps = 'many': it should be a valid integer"),
        ({"optim.lr": "nan"}, "optim.lr = 'nan'"),
        ({"parallel.zero": 4}, "parallel.zero = '4': it should be less than or equal to 3"),
        ({"train.precision": "half"}, "'fp32', 'bf16'"),
        ({"parallel.ranks": 6, "parallel.shard": 4}, "parallel.shard = 2 or 3 or 6"),
        ({"parallel.zero": 0, "parallel.shard": 2}, "which shards nothing"),
        ({"data.train": "absent.txt"}, "data.train: no such file or directory: .*absent.txt"),
        ({"model.source": "7b"}, "not a directory, a hub name .* or a preset .tiny"),
        ({"model.source": "./no/such/directory"}, "there is no directory"),
        (
            {"train.global_batch": 32},
            "18 sequences of 16 tokens, fewer than train.global_batch = 32",
        ),
        ({"optim.lr": 0.1, "optim.min_lr": 1}, "optim.min_lr = 1.0 is above"),
        ({"optim.schedule": "wsd", "optim.decay_steps": 9}, "more than train.steps = 3"),
        ({"train.valid_every": 2}, "needs data.valid"),
        ({"train.stop_after": 2, "checkpoint.every": 0}, "train.stop_after needs a checkpoint"),
        ({"run.from": "nowhere"}, "run.from: there is no checkpoint in"),
        ({"data.train": __file__}, "text needs a tokenizer"),
        (
            {"data.train": __file__, "data.tokenizer": "bytes"},
            "beyond the model's vocabulary of 101",
        ),
        ({"data.cache": f"{__file__}/cache"}, "Not a directory"),
    ],
)
def test_invalid_settings_exit_with_status_2(run_invalid_command, changes, message):
    assert re.search(message, run_invalid_command(**changes))


@pytest.mark.parametrize(
    ("other_name", "key"),
    [
        ("gradient_checkpointing", "train.recompute"),
        ("gradient_accumulation_steps", "train.global_batch"),
        ("learning_rate", "optim.lr"),
        ("per_device_train_batch_size", "train.micro_batch"),
        ("num_train_epochs", "train.epochs"),
        ("max_seq_length", "data.seq_len"),
        ("output_dir", "run.dir"),
    ],
)
def test_another_trainers_name_suggests_the_equivalent_key(
    run_invalid_command, tmp_path, other_name, key
):
    path = tmp_path / "run.toml"
    for section in ("", "[train]", "[training_args]"):
        path.write_text(f"{section}\n{other_name} = true")
        assert f"did you mean {key}" in run_invalid_command(path)
    for flag in (other_name, other_name.replace("_", "-"), f"train.{other_name}"):
        assert f"did you mean {key}" in run_invalid_command(f"--{flag}", "1")
    for values in ({other_name: True}, {"train": {other_name: 1}}):
        with pytest.raises(InputError, match=f"did you mean {key}"):
            shardwright.train(values)
        with pytest.raises(InputError, match=f"did you mean {key}"):
            shardwright.train(**values)
        with pytest.raises(ValueError, match=f"did you mean {key}"):
            Settings(**values)
    with pytest.raises(ValueError, match=f"did you mean {key}"):
        Settings().replace({other_name: 1})


def test_every_suggested_key_exists():
    assert other_trainers._OTHER_NAMES.keys() <= dict(Settings.keys_and_fields()).keys()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[optim]\nclipp = 1", "run.toml: unknown setting optim.clipp; did you mean optim.clip"),
        ("[optim]\nlr = ", "run.toml is not valid TOML"),
        ("lr = 1", "did you mean optim.lr"),
        ("[optim.lr]\nx = 1", "optim.lr = "),
        ("[run]\nseed = true", "run.seed = true"),
    ],
)
def test_an_error_in_a_settings_file_names_the_file(run_invalid_command, tmp_path, text, message):
    (tmp_path / "run.toml").write_text(text)
    assert message in run_invalid_command(tmp_path / "run.toml")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "t5"}, "model_type = 't5' is not supported"),
        ({"hidden_act": "relu2"}, "hidden_act = 'relu2' is not supported"),
        ({"rope_scaling": {"type": "longrope"}}, "rope_type = 'longrope' is not supported"),
        ({"rope_scaling": {"type": "default", "mrope_section": [1]}}, "mrope_section"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor = 0.5 is not supported"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"num_key_value_heads": 3}, "num_key_value_heads = 3 does not divide"),
        ({"num_hidden_layers": 10**9}, "num_hidden_layers"),
        (
            {"rope_scaling": {"type": "dynamic", "factor": 2}, "max_position_embeddings": 8},
            "dynamic",
        ),
    ],
)
def test_an_option_that_is_not_implemented_is_refused_by_name(
    run_invalid_command, tmp_path, changes, message
):
    (tmp_path / "config.json").write_text(json.dumps({**harness.BASE_CONFIG, **changes}))
    assert message in run_invalid_command(**{"model.source": tmp_path})


def test_pickled_weights_are_neither_loaded_nor_ignored(run_invalid_command, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(harness.BASE_CONFIG))
    (tmp_path / "pytorch_model.bin").touch()
    assert "pytorch_model.bin is not read" in run_invalid_command(**{"model.source": tmp_path})


def test_a_failed_download_is_an_error(run_invalid_command, monkeypatch):
    def raise_connection_error(*args, **kwargs):
        raise ConnectionError("no route")

    monkeypatch.setattr("huggingface_hub.snapshot_download", raise_connection_error)
    assert "from the hub failed: no route" in run_invalid_command(**{"model.source": "some/model"})


def test_overrides_replace_file_values_and_toml_round_trips(tmp_path):
    path = tmp_path / "run.toml"
    path.write_bytes(
        '\ufeff[train]\r\nsteps = 5\r\nglobal_batch = 2\r\n[run]\r\nfrom = "a\\"b"'.encode()
    )
    settings = load_settings(path, {"train.steps": "7", "data": {"train": path}})
    assert (settings.train.steps, settings.train.global_batch) == (7, 2)
    assert (settings.run.from_, settings.data.train) == ('a"b', [str(path)])
    path.write_text(format_toml(settings))
    assert load_settings(path, {}).in_force() == settings.in_force()


def test_the_default_run_directory_depends_only_on_keys_that_affect_the_result(inputs):
    def compute_directory(changes):
        return compute_run_directory(load_settings(inputs, changes))

    neutral_changes = {
        "parallel.zero": 3,
        "train.stop_after": 1,
        "checkpoint.every": 1,
        "run.seed": 0,
    }
    assert compute_directory(neutral_changes) == compute_directory({})
    variants = ({}, {"run.seed": 1}, {"optim.lr": 1}, {"train.steps": 9})
    assert len(set(map(compute_directory, variants))) == 4


def test_the_default_learning_rate_is_lower_for_pretrained_weights(inputs):
    def get_default_learning_rate(init):
        job = harness.prepare_job({**inputs, "run.dir": "/nonexistent", "model.init": init})
        return job.settings.optim.lr

    assert get_default_learning_rate("auto") < get_default_learning_rate("random") / 10


def test_a_setting_with_no_effect_is_logged(inputs, caplog):
    with caplog.at_level("INFO"):
        harness.prepare_job({**inputs, "run.dir": "/nonexistent", "optim.momentum": 0.5})
    assert "optim.momentum has no effect with optim.name = adamw" in caplog.text


def test_repeated_data_flags_accumulate_and_globs_work_from_any_directory(tmp_path, monkeypatch):
    (tmp_path / "x [1]").mkdir()
    monkeypatch.chdir(tmp_path / "x [1]")
    for name in ("a.txt", "b.txt", "c.md"):
        Path(name).write_text("some text")
    jobs = []

    def prepare_and_exit(task, train_settings, prepare, endpoint):
        jobs.append(prepare())
        sys.exit()

    monkeypatch.setattr(supervisor, "supervise_task", prepare_and_exit)
    with pytest.raises(SystemExit):
        main(["train", "--model.source", "tiny", "--data.train", "*.txt", "--data.train", "c.md"])
    assert jobs[0].samples["train"].store.document_count == 3


@pytest.mark.parametrize(
    ("changes", "steps"),
    [
        ({"train.tokens": "0.2k", "optim.warmup_tokens": 33}, (4, 1, 3)),
        ({"train.epochs": 2.5, "optim.warmup_epochs": 0.5, "optim.decay_epochs": 1}, (12, 3, 5)),
        # Steps of 1, 1, 2, 2, 4, 4... sequences.
        (
            {
                "train.tokens": 400,
                "train.batch_warmup": ["1:32", "2:90"],
                "optim.warmup_tokens": 64,
            },
            (9, 3, 6),
        ),
        ({"train.steps": 9, "optim.schedule": "wsd", "optim.decay_tokens": 128}, (9, 0, 2)),
    ],
)
def test_lengths_in_tokens_and_epochs_become_steps(inputs, changes, steps):
    base = {**inputs, "train.steps": None, "train.global_batch": 4, "run.dir": "/nonexistent"}
    settings = harness.prepare_job(base | changes).settings
    assert (settings.train.steps, settings.optim.warmup_steps, settings.optim.decay_steps) == steps


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"train.tokens": "1B"}, "train.steps and train.tokens set the same length"),
        ({"train.batch_warmup": "4"}, "'4' is not SEQUENCES:TOKENS"),
        ({"train.batch_warmup": ["2:1M", "4:1k"]}, "4:1k must have"),
        ({"train.batch_warmup": "8:1M"}, "at most train.global_batch = 7"),
    ],
)
def test_lengths_that_contradict_are_refused(inputs, tmp_path, changes, message):
    with pytest.raises(InputError, match=message):
        shardwright.train(inputs | changes | {"run.dir": tmp_path / "run"})


def test_a_flag_overrides_a_length_in_another_unit():
    assert load_settings({"train.steps": 5}, {"train.tokens": "1.5B"}).given() == {
        "train.tokens": 15 * 10**8
    }


def test_the_learning_rate_follows_the_token_count_during_batch_warmup():
    train = {"steps": 6, "global_batch": 4, "batch_warmup": ["1:4", "2:8"]}
    settings = load_settings(
        {"data.seq_len": 2}, {"train": train, "optim": {"lr": 8, "warmup_steps": 4}}
    )
    assert [compute_learning_rate(settings, step) for step in range(1, 5)] == [1, 2, 4, 8]


def test_learning_rate_schedules():
    def compute_learning_rates(schedule, decay_steps):
        optim = {"lr": 1, "min_lr": 0.2, "warmup_steps": 2, "decay_steps": decay_steps}
        settings = load_settings(
            {"train.steps": 8, "train.global_batch": 3, "optim.schedule": schedule},
            {"optim": optim},
        )
        return pytest.approx([compute_learning_rate(settings, step) for step in range(1, 9)])

    assert compute_learning_rates("constant", 0) == [0.5, 1, 1, 1, 1, 1, 1, 1]
    assert compute_learning_rates("wsd", 4) == [0.5, 1, 1, 1, 0.8, 0.6, 0.4, 0.2]
    cosine_offset = 0.4 * math.sqrt(0.5)
    assert compute_learning_rates("cosine", 4) == [
        0.5,
        1,
        0.6 + cosine_offset,
        0.6,
        0.6 - cosine_offset,
        0.2,
        0.2,
        0.2,
    ]


@pytest.mark.parametrize("name", PRESETS)
def test_preset_sizes_match_their_names(name):
    config = parse_model_config(PRESETS[name], name)
    parameter_count = sum(
        parameter.numel()
        for parameter in build_unsharded_decoder(config, Settings()).parameters()
        if parameter.ndim > 1
    )
    assert parameter_count == config.parameter_count
    nominal_count = 1e6 if name == "tiny" else float(name[:-1]) * {"m": 1e6, "b": 1e9}[name[-1]]
    assert 0.8 < parameter_count / nominal_count < 1.25


def test_flop_count():
    config = parse_model_config({**harness.BASE_CONFIG, "num_hidden_layers": 1}, "")
    weight_count = 32 * (32 + 16 + 16 + 32 + 3 * 48) + 101 * 32
    assert count_sequence_flops(config, 4) == 6 * 4 * weight_count + 12 * 32 * (1 + 2 + 3 + 4)
    assert (get_peak_flops(H100, "bf16"), get_peak_flops(CPU, "bf16")) == (989e12, None)


def choose_preset_layout(preset, hardware, **changes):
    base = {
        "data.seq_len": 4096,
        "train.global_batch": 64,
        "train.steps": 1000,
        "parallel.ranks": 8,
    }
    settings = load_settings(base, changes)
    config = parse_model_config(PRESETS[preset], preset)
    return choose_layout(settings, config, hardware, count_training_flops(settings, config))


def test_unset_layout_is_chosen_to_fit():
    small, large = choose_preset_layout("1b", H100), choose_preset_layout("8b", H100)
    assert (small.train.precision, small.train.compile, small.parallel.zero) == ("bf16", "on", 1)
    assert large.parallel.zero > 1
    assert large.train.micro_batch < small.train.micro_batch
    assert choose_preset_layout("8b", H100, parallel={"zero": 0, "ranks": 8}).parallel.shard == 1
    short = choose_preset_layout("tiny", CPU, train={"steps": 2}).train
    assert (short.precision, short.compile) == ("fp32", "off")
    with pytest.raises(InputError, match="fp8 does not run on A100"):
        choose_preset_layout(
            "1b", Hardware("cuda", "A100", 1, 1, True, False, True), train={"precision": "fp8"}
        )


def test_help_and_settings_errors_need_no_torch():
    code = "import sys; from shardwright.cli.main import main; main(['train', '--run.sed', '1']); "
    code += "assert not {'torch', 'numpy', 'transformers'} & set(sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True).returncode == 0


def test_every_setting_is_in_the_manual_with_its_default():
    manual = (PROJECT_ROOT / "docs/settings.md").read_text()
    for name, field in Settings.keys_and_fields():
        assert f"| `{name}` | {get_unset_description(field) or field.default} |" in manual


@pytest.mark.parametrize(
    "path", sorted(PROJECT_ROOT.glob("recipes/*.toml")), ids=lambda path: path.name
)
def test_recipes_are_valid(path):
    assert load_settings(path, {}).model.source
