"""Tensor, context, pipeline and expert parallelism, in combination, against `transformers`."""

import itertools
import os
import random
from unittest import mock

import pytest
import torch

from shardwright.kernels import weight_gradients
from shardwright.model.native.experts import Router
from shardwright.parallel.collectives import GlooFsdpCollective
from shardwright.parallel.pipeline import Pipeline
from tests.support import harness, model_configs, oracle
from tests.support.layout_cases import (
    ALL_EXPERTS,
    BF16,
    COMPILED,
    IDLE_EXPERTS,
    create_case_runner,
    make_layout_case,
)

SCHEDULES = ("gpipe", "1f1b", "interleaved", "zero-bubble", "dualpipe")
FACTORS = {
    "architecture": tuple(model_configs.ARCHITECTURES),
    "tied": (False, True),
    "parallel.zero": (0, 1, 2, 3),
    "parallel.tp": (1, 2),
    "context": (None, "ring", "ulysses"),
    "pipeline": (None, *SCHEDULES),
    "parallel.ep": (1, 2),
    "train.recompute": ("none", "selective", "full"),
    "train.micro_batch": (1, 3),  # with and without accumulation
}


def create_pairwise_cases(seed=0):
    """Return greedily chosen cases that cover every pair of values of different factors."""
    generator = random.Random(seed)
    all_cases = [
        dict(zip(FACTORS, row, strict=True)) for row in itertools.product(*FACTORS.values())
    ]
    valid_cases = [
        case
        for case in all_cases
        if case["parallel.ep"] == 1 or case["architecture"] in model_configs.MOE_ARCHITECTURES
    ]

    def get_pairs(case):
        return set(itertools.combinations(case.items(), 2))

    missing_pairs = set().union(*map(get_pairs, valid_cases[::7]))
    cases = []
    while missing_pairs:
        target = min(missing_pairs, key=str)
        matching = [
            case for case in valid_cases if all(case[key] == value for key, value in target)
        ]
        candidates = generator.sample(matching, min(300, len(matching)))
        cases.append(max(candidates, key=lambda case: len(get_pairs(case) & missing_pairs)))
        missing_pairs -= get_pairs(cases[-1])
    assert set().union(*map(get_pairs, cases)) == set().union(*map(get_pairs, valid_cases))
    return cases


def make_sweep_case(index, factors):
    """Return the rank count and the changes of a sweep case. Every third has data parallelism."""
    case = dict(factors)
    context, pipeline = case.pop("context"), case.pop("pipeline")
    if context:
        case |= {"parallel.cp": 2, "parallel.cp_method": context}
    if pipeline:
        case |= {"parallel.pp": 2, "parallel.schedule": pipeline}
    stage_size = case["parallel.tp"] * (2 if context else 1)
    replica_size = stage_size * (2 if pipeline else 1)
    replica_count = 2 if stage_size == 1 or (replica_size < 8 and index % 3 == 0) else 1
    if replica_size == 8:
        case["train.global_batch"] = 3
    if index % 2:
        case["run"] = harness.train_as_one_unit
    return replica_size * replica_count, case | {"train.steps": 2}


def count_matmuls(world, settings):
    """Train, counting matmuls, and the weight gradients that ran outside any backward pass."""
    is_outside_backward, original = [], weight_gradients.add_product

    def record_product(*args):
        is_outside_backward.append(torch._C._current_graph_task_id() < 0)
        original(*args)

    with (
        mock.patch.object(weight_gradients, "add_product", record_product),
        torch.profiler.profile() as profile,
    ):
        harness.run_training(world, {**settings, "run.dir": settings["run.dir"] + "-counted"})
    names = ("aten::mm", "aten::addmm", "aten::addmm_", "aten::bmm")
    return sum(event.count for event in profile.key_averages() if event.key in names), sum(
        is_outside_backward
    )


def train_and_record_masks(world, settings):
    masks, original = [], torch.nn.functional.dropout

    def record_dropout(x, *args):
        out = original(x, *args)
        masks.append((out == 0).numpy().tobytes())
        return out

    with mock.patch("torch.nn.functional.dropout", record_dropout):
        return harness.run_training(world, settings) | {"masks": masks}


def train_and_count_gathers(world, settings):
    """Train, counting all-gathers of weights, and the bytes that stages hold between steps."""
    gather = mock.patch.object(
        GlooFsdpCollective, "__call__", autospec=True, side_effect=GlooFsdpCollective.__call__
    )
    step = mock.patch.object(
        Pipeline, "run_forward_backward", autospec=True, side_effect=Pipeline.run_forward_backward
    )
    with gather as calls, step as steps:
        result = harness.run_training(world, settings)
    sizes = [
        (call.kwargs["output_tensor"].numel(), call.kwargs["input_tensor"].numel())
        for call in calls.mock_calls
    ]
    receive_infos = [
        info
        for stage in steps.call_args.args[0].stages
        for infos_by_chunk in (stage.args_recv_info, stage.grad_recv_info)
        for infos in infos_by_chunk.values()
        for info in infos
    ]
    buffers = [getattr(info, "buffer", None) for info in receive_infos]
    return result | {
        "gathers": sum(output_size > input_size for output_size, input_size in sizes),
        "reductions": sum(output_size < input_size for output_size, input_size in sizes),
        "buffer_bytes": sum(buffer.nbytes for buffer in buffers if buffer is not None),
    }


def train_with_reversed_replay_scores(world, settings):
    """Train with recomputed router scores that sort in the reverse order of the first ones."""
    select_experts, replays = Router._select_experts, []

    def select_with_reversed_scores(self, scores):
        replays.append(torch._C._current_graph_task_id() >= 0)
        return select_experts(self, scores * (-1 if replays[-1] else 1))

    with mock.patch.object(Router, "_select_experts", select_with_reversed_scores):
        result = harness.run_training(world, settings)
    assert any(replays)
    return result


def train_and_count_matmuls(world, settings):
    return harness.run_training(world, settings) | {
        "counts": count_matmuls(world, {**settings, "train.global_batch": 8})
    }


GRAPHED = {"train__cuda_graphs": "on", "recovery__check_every": 2}
CLIPPED = {"optim__clip": 0.1, "optim__lr": 1.0, "tied": True}
ADAMW = {"optim__name": "adamw", "optim__lr": 1e-3, "optim__eps": 1e-4, "optim__weight_decay": 0.5}
RANDOM_INIT = {
    "architecture": "deepseek_v3",
    "tied": True,
    "model__init": "random",
    "train__steps": 1,
}
RANDOM_INIT["config"] = {"num_hidden_layers": 3}

EXACT_CASES = {
    f"sweep-{index}": make_sweep_case(index, case)
    for index, case in enumerate(create_pairwise_cases())
} | {
    "odd-length-tp": (2, make_layout_case(tp=2, data__seq_len=15)),
    "odd-length-ring": (
        4,
        make_layout_case("gpt2", cp=4, data__seq_len=15, config={"max_position_embeddings": 15}),
    ),
    "one-target-ring": (
        4,
        make_layout_case(cp=4, data__train="one-target.jsonl", train__global_batch=1),
    ),
    "one-target-ulysses": (
        4,
        make_layout_case(
            cp=4, cp_method="ulysses", data__train="one-target.jsonl", train__global_batch=1
        ),
    ),
    "two-kv-heads-tp4": (4, make_layout_case("olmo2", tp=4)),
    "nine-heads-tp4": (
        4,
        make_layout_case("qwen3", tp=4, config={"vocab_size": 2100, "pad_token_id": 7}),
    ),
    "graphed": (2, make_layout_case("gemma2", tied=True, **GRAPHED)),
    "graphed-ramp": (
        3,
        make_layout_case(zero=0, train__batch_warmup="2:32", train__micro_batch=1, **GRAPHED),
    ),
    "graphed-frozen": (1, make_layout_case("qwen2", model__freeze="layers.0", **GRAPHED)),
    "tp3": (3, make_layout_case("gemma2", tp=3, tied=True)),
    "ring3": (3, make_layout_case("mistral", cp=3, zero=2)),
    "ulysses3": (3, make_layout_case("deepseek_v3", cp=3, cp_method="ulysses")),
    "seven-layers-pp3": (3, make_layout_case(pp=3, tied=True, config={"num_hidden_layers": 7})),
    "four-virtual-stages": (
        4,
        make_layout_case(
            pp=2,
            virtual_stages=4,
            zero=1,
            train__global_batch=16,
            train__steps=2,
            config={"num_hidden_layers": 6},
        )
        | {"run": train_and_count_gathers},
    ),
    "three-virtual-stages": (
        2,
        make_layout_case(pp=2, virtual_stages=3, config={"num_hidden_layers": 5}),
    ),
    **{
        f"pp4-{schedule}-{batch}": (
            4,
            make_layout_case(
                pp=4,
                schedule=schedule,
                tied=True,
                train__global_batch=batch,
                train__micro_batch=1,
                train__steps=2,
                config={"num_hidden_layers": 6},
            ),
        )
        for schedule, batch in zip(SCHEDULES * 2, (1, 2, 3, 5, 3, 5, 5, 9, 1, 9), strict=True)
    },
    "clipped-pp-tp": (4, make_layout_case(pp=2, tp=2, **CLIPPED)),
    "clipped-tp-ep": (4, make_layout_case("mixtral", tp=2, ep=2, zero=3, **CLIPPED)),
    "adamw-tied-pp-zero0": (4, make_layout_case(pp=2, zero=0, tied=True, **ADAMW)),
    "adamw-tied-pp-zero1": (4, make_layout_case("qwen3_moe", pp=2, zero=1, tied=True, **ADAMW)),
    "ep4": (4, make_layout_case("mixtral", ep=4)),
    "ep2-hybrid": (8, make_layout_case("mixtral", ep=2, zero=3, shard=4)),
    "tp2-hybrid": (8, make_layout_case("qwen3_moe", tp=2, cp=2, zero=2, shard=2)),
    "idle-experts": (
        4,
        make_layout_case("mixtral", ep=2, zero=2, train__global_batch=2, **IDLE_EXPERTS),
    ),
    "idle-experts-ep4": (
        4,
        make_layout_case("mixtral", ep=4, zero=3, train__global_batch=1, **IDLE_EXPERTS),
    ),
    "capacity": (4, make_layout_case("mixtral", tp=2, cp=2, ep=4, moe__capacity_factor=0.8)),
    "capacity-alone": (1, make_layout_case("mixtral", moe__capacity_factor=0.8)),
    **{
        f"replayed-{recompute}": (
            2,
            make_layout_case("mixtral", ep=2, train__recompute=recompute)
            | {"run": train_with_reversed_replay_scores},
        )
        for recompute in ("selective", "full")
    },
    "unbalanced": (2, make_layout_case("mixtral", moe__balance="none")),
    "deepseek-loss": (
        2,
        make_layout_case("deepseek_v3", cp=2, moe__balance="loss", moe__balance_weight=0.2),
    ),
    "deepseek-bias": (
        4,
        make_layout_case("deepseek_v3", pp=2, ep=2, moe__bias_rate=0.05, train__recompute="full"),
    ),
    "deepseek-plain": (
        2,
        make_layout_case(
            "deepseek_v3",
            tp=2,
            config={
                "q_lora_rank": None,
                "rope_interleave": False,
                "attention_bias": True,
                "norm_topk_prob": False,
            },
        ),
    ),
    "compiled-tp-ring": (
        4,
        make_layout_case("qwen3", tp=2, cp=2, train__recompute="selective", **COMPILED),
    ),
    "compiled-experts": (
        2,
        make_layout_case("mixtral", tp=2, ep=2, train__recompute="full", **COMPILED),
    ),
}
COUNTED_CASES = {
    schedule: (
        2,
        make_layout_case(pp=2, schedule=schedule, train__micro_batch=1, **COMPILED)
        | {"run": train_and_count_matmuls},
    )
    for schedule in ("1f1b", "zero-bubble", "dualpipe")
}
APPROXIMATE_CASES = {
    "bf16-dense": (
        8,
        make_layout_case("gemma2", tp=2, cp=2, pp=2, schedule="zero-bubble", zero=3, **BF16),
    ),
    "bf16-compiled": (
        2,
        make_layout_case(
            "olmo2", cp=2, cp_method="ulysses", train__recompute="selective", **BF16, **COMPILED
        ),
    ),
    "bf16-experts": (4, make_layout_case("mixtral", tp=2, ep=4, **ALL_EXPERTS, **BF16)),
    "fp8": (4, make_layout_case("qwen2", tp=2, pp=2, schedule="dualpipe", train__precision="fp8")),
}
OTHER_CASES = {
    "masks": (
        4,
        make_layout_case(tp=2, cp=2, model__dropout=0.5, train__global_batch=2, train__steps=2)
        | {"run": train_and_record_masks},
    ),
    "random-1": (1, make_layout_case(**RANDOM_INIT)),
    "random-tp-ep": (4, make_layout_case(tp=2, ep=4, zero=3, **RANDOM_INIT)),
    "random-pp-cp": (4, make_layout_case(pp=2, cp=2, schedule="dualpipe", **RANDOM_INIT)),
    **{
        f"dropout-{recompute}": (
            8,
            make_layout_case(
                tp=2, cp=2, pp=2, model__dropout=0.3, train__steps=1, train__recompute=recompute
            ),
        )
        for recompute in ("none", "selective", "full")
    },
}
if os.getenv("SHARDWRIGHT_TEST_16_RANKS"):
    EXACT_CASES["16-ranks"] = (
        16,
        make_layout_case("deepseek_v3", tp=2, cp=2, pp=2, ep=2, zero=3, tied=True),
    )
CASES = EXACT_CASES | COUNTED_CASES | APPROXIMATE_CASES | OTHER_CASES


@pytest.fixture(scope="module")
def runs(inputs, tmp_path_factory):
    return create_case_runner(CASES, inputs, tmp_path_factory.mktemp("parallel"))


@pytest.mark.parametrize("name", EXACT_CASES | COUNTED_CASES)
def test_equals_one_process(runs, name):
    oracle.assert_equal(*runs(name))


@pytest.mark.parametrize("name", APPROXIMATE_CASES)
def test_reduced_precision_is_near(runs, name):
    oracle.assert_near(*runs(name), 0.4 if name == "fp8" else 0.06)


@pytest.mark.parametrize("name", ["zero-bubble", "dualpipe"])
def test_weight_gradients_are_deferred_and_not_computed_twice(runs, name):
    (baseline_count, baseline_deferred), (matmul_count, deferred) = (
        map(sum, zip(*(rank["counts"] for rank in runs(case)[1]), strict=True))
        for case in ("1f1b", name)
    )
    assert matmul_count == baseline_count
    assert (
        deferred - baseline_deferred == 3 * 8 * 4 * 7
    )  # steps, micro-batches, layers, projections


@pytest.mark.parametrize("name", ["random-tp-ep", "random-pp-cp"])
def test_random_weights_do_not_depend_on_the_layout(runs, name):
    single_rank, multi_rank = (
        harness.assemble_tensors(result["initial"] for result in runs(case)[1])
        for case in ("random-1", name)
    )
    harness.assert_identical(single_rank, multi_rank)
    harness.assert_rows_distinct(multi_rank)


@pytest.mark.parametrize("recompute", ["selective", "full"])
def test_recompute_reuses_dropout_masks_and_replicas_stay_equal(runs, recompute):
    plain, recomputed = (
        harness.assemble_tensors(result["weights"] for result in runs(f"dropout-{name}")[1])
        for name in ("none", recompute)
    )
    torch.testing.assert_close(recomputed, plain, rtol=0, atol=1e-6)


def test_all_dropout_masks_differ(runs):
    masks = [mask for rank in runs("masks")[1] for mask in rank["masks"]]
    assert len(set(masks)) == len(masks) == 4 * 2 * 2 * 2  # ranks, steps, layers, sites


def test_a_pipeline_gathers_once_a_step_and_keeps_no_buffers(runs):
    for rank in runs("four-virtual-stages")[1]:
        assert (rank["gathers"], rank["buffer_bytes"]) == (rank["reductions"], 0)


def test_dropped_assignments_are_reported(runs):
    single_rank_metrics, sharded_metrics = (
        harness.read_metrics(runs(name)[0]["run.dir"]) for name in ("capacity-alone", "capacity")
    )
    assert [line["dropped_share"] for line in single_rank_metrics] == [
        line["dropped_share"] for line in sharded_metrics
    ]
    assert all(0.1 < line["dropped_share"] < 0.6 for line in single_rank_metrics)
