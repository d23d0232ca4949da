"""The CUDA path end to end. Several ranks share one GPU over NCCL if there is only one."""

import functools
import json

import pytest
import torch

from shardwright.optim.optimizer import Optimizer
from shardwright.training.engine_factory import create_decoder_engine
from shardwright.training.layout_selection import select_layout
from tests.api import test_custom_training as custom_training
from tests.objectives import test_token_objective as token_objective
from tests.support import harness, oracle
from tests.support.layout_cases import (
    ALL_EXPERTS,
    BF16,
    COMPILED,
    IDLE_EXPERTS,
    create_case_runner,
    make_layout_case,
)
from tests.training.callbacks import test_recovery as recovery
from tests.training.test_engine import ADAMW, FP16, LORA, MUON, train_with_small_limits

pytestmark = pytest.mark.gpu


def run_step_without_sync(world, settings, objective=None):
    job = harness.prepare_job(settings)
    resolved = select_layout(world, job, 0)
    engine = create_decoder_engine(world, resolved, job.model.config, objective)
    engine.initialize_weights()
    optimizer = Optimizer(engine.model, resolved)
    samples = job.samples["train"]
    engine.run_step(optimizer, engine.prepare_batches(samples, 0), 1, 1e-3)()
    torch.cuda.set_sync_debug_mode("error")
    wait_for_step = engine.run_step(optimizer, engine.prepare_batches(samples, 7), 2, 1e-3)
    torch.cuda.set_sync_debug_mode("default")
    return wait_for_step().is_finite


def run_objective_step_without_sync(world, settings):
    return run_step_without_sync(world, settings, token_objective.create_objective())


def train_and_check_async_operators(world, settings):
    harness.run_training(world, {**settings, "run.dir": settings["run.dir"] + "-compiling"})
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        result = harness.run_training(world, settings)
    used = {event.key for event in profile.key_averages()}
    assert {"symm_mem::fused_all_gather_matmul", "symm_mem::fused_matmul_reduce_scatter"} <= used
    return result


def make_offload_case(target, *architecture, **options):
    offload_options = {"train__offload": target, "train__offload_activations": target}
    return make_layout_case(*architecture, **offload_options, **options) | {
        "run": train_with_small_limits
    }


TUNED = {**BF16, **COMPILED}
FUSABLE_EXPERTS = {"hidden_size": 64, "intermediate_size": 64, **ALL_EXPERTS["config"]}
FUSED = {"config": FUSABLE_EXPERTS, "moe__kernel": "triton", **BF16}
FP8 = {"train__precision": "fp8", **COMPILED}
SYNC_CHECKED = {"run": run_step_without_sync}
# Each group is one set of ranks; `pytest -k GROUP` runs it alone.
GROUPS = {
    "single": (
        1,
        {
            "fp32": make_layout_case(),
            "bf16": make_layout_case(**BF16),
            "tuned": make_layout_case("mistral", **TUNED),
            "fp8": make_layout_case("qwen2", **FP8),
            **{name: make_layout_case(name, **BF16) for name in ("gpt2", "gemma2", "olmo2")},
        },
    ),
    "mixture": (
        1,
        {
            "fp32": make_layout_case("deepseek_v3"),
            "idle": make_layout_case("mixtral", **IDLE_EXPERTS),
            "latent": make_layout_case(
                "deepseek_v3", config={"topk_group": 4, "num_experts_per_tok": 8}, **BF16
            ),
            "tuned": make_layout_case("mixtral", **ALL_EXPERTS, **TUNED),
        },
    ),
    "fused": (
        2,
        {
            "selected": make_layout_case("mixtral", config=FUSABLE_EXPERTS, **BF16),
            "zero3": make_layout_case("mixtral", zero=3, train__recompute="full", **FUSED),
            "ep": make_layout_case("mixtral", tp=2, ep=2, **FUSED, **COMPILED),
            "pp": make_layout_case("mixtral", pp=2, schedule="zero-bubble", **FUSED),
        },
    ),
    "sharded": (
        2,
        {
            **{f"zero{stage}": make_layout_case(zero=stage) for stage in range(4)},
            "tuned": make_layout_case(zero=3, train__recompute="selective", **TUNED),
        },
    ),
    "split": (
        2,
        {
            "tp": make_layout_case("qwen3", tp=2, tied=True),
            "ring": make_layout_case("mistral", cp=2),
            "ring-flash": make_layout_case("gemma2", cp=2, **BF16),
            "ulysses": make_layout_case(cp=2, cp_method="ulysses"),
            "ep": make_layout_case("mixtral", ep=2, moe__capacity_factor=0.8),
            "ep-idle": make_layout_case("mixtral", ep=2, **IDLE_EXPERTS),
            "tuned": make_layout_case("mixtral", tp=2, ep=2, **ALL_EXPERTS, **TUNED),
        },
    ),
    "piped": (
        2,
        {
            **{
                name: make_layout_case(pp=2, schedule=name, tied=True, zero=3)
                for name in ("gpipe", "1f1b", "interleaved", "zero-bubble", "dualpipe")
            },
            "fp8": make_layout_case("qwen2", pp=2, schedule="zero-bubble", **FP8),
        },
    ),
    "combined": (
        8,
        {
            "hybrid": make_layout_case(zero=3, shard=2),
            "all": make_layout_case("deepseek_v3", tp=2, cp=2, pp=2, ep=2, zero=3, tied=True),
            "dp": make_layout_case("mixtral", tp=2, pp=2, ep=4, schedule="dualpipe"),
        },
    ),
    "offloaded": (
        2,
        {
            **{
                f"cpu-zero{stage}": make_offload_case("cpu", zero=stage, tied=True, **ADAMW)
                for stage in (1, 3)
            },
            "disk": make_offload_case("disk", zero=3, **ADAMW),
            "muon-tp": make_offload_case("cpu", "mixtral", tp=2, ep=2, **MUON),
            "pp": make_offload_case("cpu", pp=2, tied=True, schedule="zero-bubble"),
            "tuned": make_offload_case("cpu", zero=3, optim__moments="bf16", **ADAMW, **TUNED),
        },
    ),
    "adapted": (
        2,
        {
            "muon": make_layout_case(**MUON),
            "lora": make_layout_case(tp=2, **LORA, **TUNED),
            "fp16": make_layout_case("mixtral", **ALL_EXPERTS, **FP16),
            "fp16-ring": make_layout_case(cp=2, **FP16, **COMPILED),
        },
    ),
    "async": (
        2,
        {
            "tp": make_layout_case(
                tp=2,
                tp_overlap="both",
                config={"hidden_size": 1024, "initializer_range": 0.02},
                **TUNED,
            )
            | {"run": train_and_check_async_operators},
        },
    ),
    "graphed": (
        2,
        {
            "plain": make_layout_case("gemma2", tied=True, train__cuda_graphs="on", **BF16),
            "tuned": make_layout_case(train__cuda_graphs="on", train__batch_warmup="2:32", **TUNED),
            "fp16": make_layout_case(train__cuda_graphs="on", **FP16),
            "fp8": make_layout_case("qwen2", train__cuda_graphs="on", **FP8),
        },
    ),
    "unsynced": (
        1,
        {
            "dense": make_layout_case(**TUNED) | SYNC_CHECKED,
            "muon": make_layout_case(**MUON, **BF16) | SYNC_CHECKED,
            "moe": make_layout_case("mixtral", **BF16) | SYNC_CHECKED,
            "objective": make_layout_case(**BF16) | {"run": run_objective_step_without_sync},
        },
    ),
}
TOLERANCES = {"bf16": 0.06, "fp16": 0.02, "fp8": 0.4}


@pytest.fixture(scope="module")
def runs(inputs, tmp_path_factory):
    @functools.cache
    def get_runner(group):
        size, layouts = GROUPS[group]
        valid = {"data.valid": inputs["data.train"]}
        cases = {name: (size, case | valid) for name, case in layouts.items()}
        return create_case_runner(
            cases, inputs, tmp_path_factory.mktemp(group), "cuda", timeout_seconds=150
        )

    return get_runner


@pytest.mark.parametrize(
    ("group", "name"),
    [(group, name) for group in GROUPS if group != "unsynced" for name in GROUPS[group][1]],
)
def test_equals_one_process(runs, group, name):
    settings, results = runs(group)(name)
    if tolerance := TOLERANCES.get(settings["train.precision"]):
        oracle.assert_near(settings, results, tolerance)
    else:
        oracle.assert_equal(settings, results)


@pytest.mark.parametrize("name", GROUPS["unsynced"][1])
def test_an_unsynced_step_never_waits_for_the_device(runs, name):
    assert runs("unsynced")(name)[1] == [True]


def test_the_command_resumes_bit_for_bit_and_evaluates(inputs, tmp_path):
    flags = {**inputs, "train.precision": "bf16", "train.compile": "on", "parallel.ranks": 1}
    flags["data.valid"] = inputs["data.train"]
    for name, extra in (("straight", {}), ("broken", {"train.stop_after": 1}), ("broken", {})):
        process = harness.run_cli("train", flags={**flags, **extra, "run.dir": tmp_path / name})
        assert process.returncode == 0, process.stderr
    assert "device=cuda" in process.stdout
    harness.assert_identical(
        *(
            harness.read_checkpoint(tmp_path / run_name / "checkpoints/step-3")
            for run_name in ("straight", "broken")
        )
    )
    process = harness.run_cli("eval", "--json", flags={"run.dir": tmp_path / "broken"})
    logged = harness.read_metrics(tmp_path / "broken")[-1]["valid_loss"]
    assert json.loads(process.stdout)["loss"] == pytest.approx(logged, rel=1e-2)


def test_guarded_runs_recover_bit_for_bit(inputs, tmp_path):
    """A crash, a bit flip and a blocked checkpoint writer, with a replay in every step."""
    settings = {**inputs, **recovery.COMMON, "train.precision": "bf16", "recovery.check_every": 1}
    settings["recovery.snapshot_every"] = 1
    calls = {
        "baseline": (harness.run_training,),
        "crashed": (recovery.train_with_crash, True),
        "flipped": (recovery.train_with_bit_flip,),
        "blocked": (recovery.train_with_blocked_writer, False),
    }
    cases = {
        name: (function, {**settings, "run.dir": str(tmp_path / name)}, *arguments)
        for name, (function, *arguments) in calls.items()
    }
    assert harness.run_on_ranks(2, cases, "cuda", 150)["blocked"]
    assert recovery.read_events(tmp_path, "baseline") == []
    for name in cases:
        recovery.assert_runs_identical(tmp_path, name)


def test_modules_equal_one_process(tmp_path):
    base = custom_training.BASE_SETTINGS
    settings = {
        key: {**base, **changes, "run.dir": str(tmp_path / str(key))}
        for key, changes in custom_training.CASES.items()
        if key[0] == 2 and key[1] != "resnet"  # its convolutions use TF32
    }
    cases = {key: (custom_training.fit_task, key[1], case) for key, case in settings.items()}
    unusual_settings = {**base, "run.dir": str(tmp_path / "rnn")}
    cases["unusual"] = custom_training.fit_unusual_model, "", unusual_settings
    assert harness.run_on_ranks(2, cases, "cuda", 150)["unusual"][0].finished
    for key, case in settings.items():
        custom_training.assert_matches_reference(case["run.dir"], key[1], case, 2)
