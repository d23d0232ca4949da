"""Muon, offload, fp16, LoRA, frozen parameters and batch warm-up, under each kind of layout."""

import itertools
from unittest import mock

import pytest
import torch

from shardwright import InputError, RunError, Settings
from shardwright.kernels import weight_gradients
from shardwright.optim import loss_scaling, muon, optimizer
from shardwright.parallel import activation_offload, offload
from shardwright.runtime import mmap_storage
from shardwright.training.resource_checks import explain_out_of_memory
from tests.support import harness, oracle
from tests.support.layout_cases import (
    ALL_EXPERTS,
    BF16,
    COMPILED,
    create_case_runner,
    make_layout_case,
)

ADAMW = {"optim__name": "adamw", "optim__lr": 1e-3, "optim__eps": 1e-4, "optim__weight_decay": 0.5}
MUON = ADAMW | {"optim__name": "muon", "optim__clip": 0.5}
DISK = {"train__offload": "disk", "train__offload_activations": "disk"}
LORA = {"lora__rank": 3, "lora__alpha": 5.0}
FP16 = {"train__precision": "fp16"}
WARM_UP = {"train__batch_warmup": ("1:16", "3:40"), "train__global_batch": 6}


def train_with_small_limits(world, settings):
    """Train with tiny size limits, and count orthogonalized matrices and file allocations."""
    patched_allocate = mock.patch.object(
        mmap_storage.MmapStorage,
        "allocate_zeros",
        autospec=True,
        side_effect=mmap_storage.MmapStorage.allocate_zeros,
    )
    with (
        mock.patch.object(activation_offload, "RESIDENT_ACTIVATION_BYTES", 0),
        mock.patch.object(mmap_storage, "RESIDENT_BYTES", 0),
        mock.patch.object(offload, "LARGE_EMBEDDING_ELEMENTS", 0),
        mock.patch.object(optimizer, "_CHUNK_ELEMENTS", 700),
        mock.patch.object(muon, "_ROUND_ELEMENTS", 5000),
        mock.patch.object(
            muon, "orthogonalize_matrices", side_effect=muon.orthogonalize_matrices
        ) as calls,
        patched_allocate as allocations,
        mock.patch.object(
            mmap_storage.MmapStorage,
            "_create_mapping",
            autospec=True,
            side_effect=mmap_storage.MmapStorage._create_mapping,
        ) as mappings,
    ):
        result = harness.run_training(world, settings)
    stacks = [call.args[0] for call in calls.mock_calls]
    return result | {
        "matrices": sum(len(x) for x in stacks if x.shape[1] <= x.shape[2]),
        "maps": mappings.call_count,
        "files": [
            (dtype, torch.Size(shape).numel())
            for _, shape, dtype in (call.args for call in allocations.mock_calls)
        ],
    }


def train_with_injected_gradients(world, settings):
    """A rank's four micro-batches give the head gradients whose sum bf16 cannot represent."""
    terms, original = itertools.cycle([1, 2**-9, 2**-10, 2**-11]), weight_gradients.add_product

    def add_injected_product(weight, a, b):
        if len(weight) == harness.VOCAB_SIZE:
            a, b = a.new_full((len(a), 1), next(terms)), b.new_ones(1, b.shape[1])
        original(weight, a, b)

    with mock.patch.object(weight_gradients, "add_product", add_injected_product):
        return harness.run_training(world, settings)


def train_with_overflows(world, settings):
    """In step n + 2, only rank n has an infinity in its shard of the reduced gradients."""
    original, steps, states = (
        optimizer.Optimizer.compute_squared_gradient_norm,
        itertools.count(2),
        [],
    )

    def compute_with_overflow(self, is_selected):
        if not next(steps) % 2:  # it is called twice a step
            state = [shard.local for shard in self.shards] + [
                x for tensors in self.state.values() for x in tensors.values()
            ]
            states.append(torch.cat([x.flatten().cpu() for x in state]))
            if len(states) == world.rank + 2:
                self.shards[-1].local_grad.view(-1)[0] = torch.inf
        return original(self, is_selected)

    with (
        mock.patch.object(
            optimizer.Optimizer, "compute_squared_gradient_norm", compute_with_overflow
        ),
        mock.patch.object(loss_scaling, "_GROWTH_INTERVAL_STEPS", 2),
    ):
        return harness.run_training(world, settings) | {"states": states}


def train_without_memory(world, settings):
    with (
        mock.patch.object(weight_gradients, "add_product", lambda *_: torch.empty(1 << 60)),
        pytest.raises(RunError) as caught,
    ):
        harness.run_training(world, settings)
    return str(caught.value)


def train_without_disk_space(world, settings):
    usage = mock.patch("shutil.disk_usage", return_value=mock.Mock(free=10, total=99))
    with usage, pytest.raises(InputError) as caught:
        harness.run_training(world, settings)
    return str(caught.value)


def make_small_limits_case(*args, **options):
    return make_layout_case(*args, train__steps=2, **options) | {"run": train_with_small_limits}


EXACT_CASES = {
    "muon": (1, make_layout_case(optim__table_gain=3, **MUON)),
    "muon-zero0": (2, make_small_limits_case("gpt2", zero=0, **MUON)),
    "muon-zero3": (3, make_small_limits_case("qwen3", zero=3, tied=True, **MUON)),
    "muon-tp-hybrid": (4, make_small_limits_case("deepseek_v3", tp=2, zero=2, shard=1, **MUON)),
    "muon-ep-cp": (4, make_small_limits_case("mixtral", ep=2, cp=2, zero=1, **MUON)),
    "muon-pp-tp": (4, make_small_limits_case("qwen3", pp=2, tp=2, schedule="dualpipe", **MUON)),
    "disk": (1, make_small_limits_case(tied=True, zero=3, optim__clip=0.1, **ADAMW, **DISK)),
    **{
        f"disk-zero{stage}": (3, make_small_limits_case(zero=stage, optim__momentum=0.5, **DISK))
        for stage in range(4)
    },
    "disk-tp-pp": (
        4,
        make_small_limits_case(tp=2, pp=2, schedule="zero-bubble", tied=True, zero=3, **DISK),
    ),
    "disk-ep-muon": (
        4,
        make_small_limits_case("deepseek_v3", ep=2, zero=3, shard=2, **MUON, **DISK),
    ),
    "disk-recompute": (
        2,
        make_small_limits_case(
            "mixtral", ep=2, train__recompute="full", train__recompute_share=0.5, **DISK
        ),
    ),
    "disk-selective": (2, make_small_limits_case(cp=2, train__recompute="selective", **DISK)),
    "cpu": (2, make_small_limits_case(train__offload="cpu", train__offload_activations="cpu")),
    "lora": (1, make_layout_case("gpt2", **LORA, lora__targets=("q_proj", "v_proj", "mlp"))),
    "lora-tp": (3, make_layout_case("qwen3", tp=3, tied=True, **LORA)),
    "lora-zero3": (4, make_layout_case(zero=3, train__recompute="full", **LORA, **ADAMW)),
    "lora-pp-cp": (4, make_layout_case(pp=2, cp=2, schedule="zero-bubble", tied=True, **LORA)),
    "lora-ep": (2, make_layout_case("deepseek_v3", tp=2, ep=2, zero=3, **LORA, **DISK)),
    "lora-compiled": (2, make_small_limits_case("olmo2", zero=3, **LORA, **DISK, **COMPILED)),
    "frozen-bottom": (
        2,
        make_layout_case(zero=3, model__freeze=("embed_tokens", "layers.0", "*norm")),
    ),
    "frozen-top": (
        4,
        make_layout_case(tp=2, pp=2, model__freeze=("layers.[23]", "norm", "lm_head")),
    ),
    "frozen-but-head": (2, make_layout_case(model__freeze=("embed_tokens", "layers", "norm"))),
    "frozen-experts": (2, make_layout_case("mixtral", ep=2, model__freeze=("experts",), **ADAMW)),
    "warm-up": (2, make_layout_case("mixtral", zero=2, **WARM_UP)),
    "warm-up-pp": (2, make_layout_case(pp=2, train__micro_batch=1, **WARM_UP)),
}
APPROXIMATE_CASES = {
    "fp16": (2, make_layout_case("mixtral", tp=2, ep=2, **ALL_EXPERTS, **FP16)),
    "fp16-ring": (2, make_layout_case("gemma2", cp=2, **FP16)),
    "lora-bf16": (2, make_layout_case(zero=3, **LORA, **BF16)),
}
TERMS = {"train__micro_batch": 1, "train__global_batch": 8, "optim__lr": 1e-5, **BF16}
OVERFLOW = {"train__steps": 8, "config": {"num_hidden_layers": 2}, **ADAMW, **FP16}
NOISE = {"train__global_batch": 4, "train__steps": 1, "train__micro_batch": 1}
OTHER_CASES = {
    **{
        f"terms-{offload}-{stage}": (
            2,
            make_layout_case(zero=stage, train__offload=offload, **TERMS)
            | {"run": train_with_injected_gradients},
        )
        for stage in range(4)
        for offload in ("none", "disk")
    },
    "overflow-pp": (4, make_layout_case(pp=2, zero=2, **OVERFLOW) | {"run": train_with_overflows}),
    "overflow-ep": (
        2,
        make_layout_case("mixtral", ep=2, **OVERFLOW | {"optim__name": "muon"}, **DISK)
        | {"run": train_with_overflows},
    ),
    "moments": (2, make_layout_case(zero=0, optim__moments="bf16", **MUON)),
    "noise": (1, make_layout_case(**NOISE)),
    "noise-split": (4, make_layout_case("llama", pp=2, schedule="zero-bubble", zero=2, **NOISE)),
    "memory": (1, make_layout_case() | {"run": train_without_memory}),
    "disk-full": (2, make_layout_case(**DISK) | {"run": train_without_disk_space}),
}


@pytest.fixture(scope="module")
def runs(inputs, tmp_path_factory):
    return create_case_runner(
        EXACT_CASES | APPROXIMATE_CASES | OTHER_CASES, inputs, tmp_path_factory.mktemp("training")
    )


@pytest.mark.parametrize("name", EXACT_CASES)
def test_equals_one_process(runs, name):
    oracle.assert_equal(*runs(name))


@pytest.mark.parametrize("name", APPROXIMATE_CASES)
def test_reduced_precision_is_near(runs, name):
    oracle.assert_near(*runs(name), 0.01 if "fp16" in name else 0.06)


@pytest.mark.parametrize(
    ("name", "matrices_per_layer"), [("muon-zero0", 6), ("muon-zero3", 7), ("muon-ep-cp", 16)]
)
def test_each_matrix_is_orthogonalized_once_and_the_load_is_balanced(
    runs, name, matrices_per_layer
):
    counts = [rank["matrices"] for rank in runs(name)[1]]
    assert sum(counts) == 2 * 2 * matrices_per_layer
    assert min(counts) > 0.6 * max(counts)


def test_orthogonalization_agrees_with_pytorch():
    torch.manual_seed(0)
    weight = torch.nn.Parameter(torch.zeros(48, 32))
    weight.grad = torch.randn(48, 32)
    torch.optim.Muon([weight], 1, adjust_lr_fn="match_rms_adamw").step()
    actual = -0.2 * 48**0.5 * muon.orthogonalize_matrices(weight.grad[None])[0]
    assert (actual - weight).norm() < 0.05 * actual.norm()  # PyTorch's is in bf16


def test_with_disk_offload_state_and_activations_are_in_files(runs):
    settings, (result,) = runs("disk")
    embedding_elements = harness.VOCAB_SIZE * 32  # its whole gradient, for each micro-batch
    elements = sum(x.numel() for x in harness.assemble_tensors([result["weights"]]).values())
    assert (
        sum(count for dtype, count in result["files"] if dtype == torch.float32)
        == 4 * elements + 2 * 3 * embedding_elements
    )
    assert result["maps"] - len(result["files"]) == 2  # one for each block, reused
    remaining_files = {path.name for path in harness.Path(settings["run.dir"]).iterdir()}
    assert remaining_files == {"logs", "metrics.jsonl", "run.json", "settings.toml"}


@pytest.mark.parametrize("zero", range(4))
@pytest.mark.parametrize("offload", ["none", "disk"])
def test_every_micro_batch_counts_and_sums_and_masters_are_fp32(runs, offload, zero):
    start, gradient, end = (
        harness.assemble_tensors(result[part] for result in runs(f"terms-{offload}-{zero}")[1])[
            "lm_head.weight"
        ]
        for part in ("initial", "gradients", "weights")
    )
    total = 2 * (1 + 2**-9 + 2**-10 + 2**-11)
    assert gradient.unique().tolist() == [total]
    torch.testing.assert_close(end, start - 3 * 1e-5 * total, rtol=0, atol=1e-7)


@pytest.mark.parametrize("name", ["overflow-pp", "overflow-ep"])
def test_one_ranks_overflow_skips_the_step_everywhere_and_halves_the_scale(runs, name):
    settings, ranks = runs(name)
    lines, skipped = harness.read_metrics(settings["run.dir"]), range(2, len(ranks) + 2)
    assert [line["step"] for line in lines if line.get("skipped") == "fp16 overflow"] == [*skipped]
    scales = [line["loss_scale"] / loss_scaling.INITIAL_SCALE for line in lines]
    lowest = 2 ** -len(ranks)
    assert scales[: len(ranks) + 4] == [
        1,
        *(2**-i for i in range(len(ranks))),
        lowest,
        lowest,
        2 * lowest,
    ]
    for rank in ranks:
        is_unchanged = [torch.equal(a, b) for a, b in itertools.pairwise(rank["states"])]
        assert is_unchanged == [step in skipped for step in range(1, 8)]


def test_bf16_moments_keep_replicas_equal_and_track_fp32_moments(runs):
    settings, ranks = runs("moments")
    assert {part.dtype for _, _, part in ranks[0]["moments"].values()} == {torch.bfloat16}
    actual = oracle.assemble_in_stored_format(settings, (result["weights"] for result in ranks))
    torch.testing.assert_close(actual, oracle.train_reference(settings).weights, rtol=0, atol=3e-4)


def test_stochastic_rounding_keeps_what_is_too_small_for_bf16():
    staging, x = optimizer.StagingArea(torch.device("cpu")), torch.ones(4000, dtype=torch.bfloat16)
    for staging.seed in range(100):
        with staging.modify_tensors([x]) as (staged,):
            staged -= 1e-4
    assert x.float().mean() == pytest.approx(0.99, abs=5e-4)


def test_frozen_parameters_have_no_master_copy_gradient_or_moments(runs):
    for rank in runs("lora-bf16")[1]:
        assert {
            (".lora_" in parameter_name, state) for parameter_name, state in rank["held"].items()
        } == {
            (True, (torch.float32, True)),
            (False, (torch.bfloat16, False)),
        }
    assert all(".lora_" in name for name, _ in runs("lora-zero3")[1][0]["moments"])


def test_batches_grow_by_tokens(runs):
    assert [line["tokens"] for line in harness.read_metrics(runs("warm-up")[0]["run.dir"])] == [
        16,
        64,
        160,
    ]


@pytest.mark.parametrize(("name", "ranks"), [("noise", 1), ("noise-split", 2)])
def test_the_noise_scale_follows_from_the_references_gradients(runs, name, ranks):
    settings = runs(name)[0]
    read_rows = harness.prepare_job(settings).samples["train"].read_rows
    model = oracle.load_model(settings["model.source"])

    def compute_squared_norm(samples):
        loss, count = oracle.compute_mean_loss(model, read_rows(samples, len(samples)))
        matrices = [
            parameter for parameter in model.model.layers.parameters() if parameter.ndim == 2
        ]
        return sum(
            float(gradient.square().sum()) for gradient in torch.autograd.grad(loss, matrices)
        ), count

    (step_square, target_count), first_batches = (
        compute_squared_norm(range(4)),
        [compute_squared_norm([rank]) for rank in range(ranks)],
    )
    # Each squared norm is signal + noise / targets; the small ones are weighted by targets squared.
    weight = sum(first_count * first_count for _, first_count in first_batches)
    first_square, first_size = (
        sum(squared_norm * first_count * first_count for squared_norm, first_count in first_batches)
        / weight,
        weight / sum(first_count for _, first_count in first_batches),
    )
    noise = (first_square - step_square) / (1 / first_size - 1 / target_count)
    expected = noise / (step_square - noise / target_count)
    actual = harness.read_metrics(settings["run.dir"])[0].get("noise_scale")
    assert actual == (pytest.approx(expected, rel=1e-2) if expected > 0 else None)


def test_pinned_tensors_share_allocations_and_do_not_overlap():
    target = offload.OffloadTarget("cpu", torch.device("cuda"), None)
    sizes = [(33, 65)] * 40 + [(7,), (0,)]
    allocate_unpinned = mock.Mock(side_effect=lambda shape, dtype: torch.empty(shape, dtype=dtype))
    with mock.patch.object(target, "allocate_empty", allocate_unpinned):
        tensors = [
            target.allocate_zeros(size, torch.float32).add_(index)
            for index, size in enumerate(sizes)
        ]
    assert all((x == index).all() and x.shape == sizes[index] for index, x in enumerate(tensors))
    slabs = [call.args[0][0] for call in allocate_unpinned.mock_calls]
    assert len(slabs) == 2 and all(size & (size - 1) == 0 for size in slabs)


def test_a_lack_of_memory_or_disk_is_explained(runs):
    (message,) = runs("memory")[1]
    assert all(part in message for part in ("out of memory", "activations", "train.micro_batch"))
    for message in runs("disk-full")[1]:
        assert "free, and the run needs 1 MiB for train.offload = disk" in message


def test_out_of_memory_in_a_pipeline_stage_is_explained():
    world = mock.Mock(device=torch.device("cpu"), size=2)
    with (
        pytest.raises(RunError, match=r"out of memory after using .*: tried 1 TiB"),
        explain_out_of_memory(world, Settings(), mock.Mock(is_external=True)),
    ):
        raise RuntimeError("stage 1 failed") from torch.OutOfMemoryError("tried 1 TiB")
