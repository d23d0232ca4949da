"""Checkpoints and exports of runs with adapters, frozen parameters, Muon, offload or fp16."""

import shutil

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file

import shardwright
from shardwright import InputError
from shardwright.checkpoint import hub_export, tensor_io
from shardwright.checkpoint.manifest import FileChecksum, Manifest
from tests.support import harness, model_configs, oracle

ADAMW = {"optim.lr": 0.02, "optim.schedule": "constant", "train.micro_batch": 2, "train.steps": 4}
DISK_OFFLOAD = {"train.offload": "disk", "parallel.zero": 3}
LORA = {"lora.rank": 2, "checkpoint.every": 3}
LORA_CASES = {
    "gpt2": {"lora.targets": ["q_proj", "v_proj", "down_proj"]},
    "qwen3": {"parallel.tp": 2},
    "deepseek_v3": {"parallel.ep": 2},
}
RESUME_CASES = {
    "muon": {"optim.name": "muon", "optim.moments": "bf16", "train.batch_warmup": ["2:50"]},
    "fp16": {"train.precision": "fp16", "lora.rank": 2},
    "moved": {"parallel.zero": 3},
}
# Whether the embeddings are tied, and a layout.
ADDED_TOKEN_CASES = {
    "tied-pp": (True, {"parallel.pp": 2}),
    "untied-tp": (False, {"parallel.tp": 2}),
}


def capture_input_error(world, settings):
    with pytest.raises(InputError) as caught:
        harness.run_training(world, settings)
    return str(caught.value)


def copy_without_one_moment(world, source, target):
    def copy_and_edit():
        checkpoint = shutil.copytree(source, target)
        manifest = Manifest.read(checkpoint)
        for name in manifest.shard_files:
            metadata = tensor_io.open_file(checkpoint / name).metadata()
            tensors = {key: tensor.clone() for key, tensor in load_file(checkpoint / name).items()}
            tensors.pop("exp_avg/norm.weight", None)
            save_file(tensors, checkpoint / name, metadata)
            manifest.files[name] = FileChecksum.from_content((checkpoint / name).read_bytes())
        manifest.write(checkpoint)

    world.run_on_rank_zero(copy_and_edit)


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("adapters")


@pytest.fixture(scope="module")
def runs(inputs, root):
    def make_settings(name, *changes):
        merged = {key: value for change in changes for key, value in change.items()}
        return {**inputs, **ADAMW, "run.dir": str(root / name), **merged}

    def make_branch_settings(name, parent, changes):
        start = {"run.from": str(root / parent), "run.dir": str(root / name), "train.steps": 1}
        return start | {"train.precision": "fp32"} | changes

    cases = {}
    for name, layout in LORA_CASES.items():
        source = harness.make_model(root / f"{name}-base", **model_configs.ARCHITECTURES[name])
        cases[name] = (
            harness.run_training,
            make_settings(name, LORA, layout, {"model.source": str(source)}),
        )
    for name, changes in RESUME_CASES.items():
        cases[f"{name}-uninterrupted"] = (
            harness.run_training,
            make_settings(f"{name}-uninterrupted", changes),
        )
        for step, offload in ((1, DISK_OFFLOAD), (2, {}), (4, DISK_OFFLOAD)):
            offload = offload if name == "moved" else {}
            cases[name, step] = (
                harness.run_training,
                make_settings(name, changes, offload, {"train.stop_after": step}),
            )
    (root / "text.txt").write_text("a<x>b<yz><x>c " * 60)
    for name, (tied, layout) in ADDED_TOKEN_CASES.items():
        source = harness.make_model(root / f"{name}-base", vocab_size=257, tie_word_embeddings=tied)
        text = {"data.train": str(root / "text.txt"), "data.tokenizer": "bytes"}
        text |= {"model.source": str(source), "data.add_tokens": ["<x>", "<yz>"]}
        cases[name] = harness.run_training, make_settings(name, text, LORA, layout)
        cases[name, "full"] = (
            harness.run_training,
            make_settings(f"{name}-full", text, {"train.steps": 1}),
        )
    cases["added-late"] = (
        harness.run_training,
        make_branch_settings("added-late", "untied-tp-full", {"lora.rank": 2}),
    )
    idle = {"num_experts_per_tok": 1, "num_local_experts": 32}
    moe = harness.make_model(root / "idle-base", **model_configs.ARCHITECTURES["mixtral"] | idle)
    cases |= {
        "idle": (
            harness.run_training,
            make_settings("idle", {"model.source": str(moe), "data.seq_len": 2}),
        ),
        "late": (
            harness.run_training,
            make_branch_settings("late", "idle", {"model.freeze": ["lm_head"]}),
        ),
        "unfrozen": (
            harness.run_training,
            make_branch_settings("unfrozen", "late", {"model.freeze": ["embed_tokens"]}),
        ),
        "adapted": (
            harness.run_training,
            make_branch_settings("adapted", "moved", {"lora.rank": 2}),
        ),
        "wider": (capture_input_error, make_branch_settings("wider", "adapted", {"lora.rank": 3})),
        "remove-moment": (
            copy_without_one_moment,
            root / "moved/checkpoints/step-4",
            root / "incomplete",
        ),
        "incomplete": (
            capture_input_error,
            make_branch_settings("from-incomplete", "incomplete", {}),
        ),
        "pattern": (
            capture_input_error,
            make_settings("pattern", {"model.freeze": ["embed_token"]}),
        ),
        "nothing": (capture_input_error, make_settings("nothing", {"model.freeze": ["*"]})),
    }
    return {name: case[1] for name, case in cases.items()}, harness.run_on_ranks(2, cases)


def read_tensors(root, name, step):
    return harness.read_checkpoint(root / name / f"checkpoints/step-{step}")


@pytest.mark.parametrize("name", RESUME_CASES)
def test_resuming_is_bit_identical_also_into_and_out_of_offload(runs, root, name):
    assert runs[1][name, 4]
    harness.assert_identical(
        read_tensors(root, name, 4), read_tensors(root, f"{name}-uninterrupted", 4)
    )
    resumed, uninterrupted = (
        Manifest.read(root / run / "checkpoints/step-4") for run in (name, f"{name}-uninterrupted")
    )
    assert resumed.progress == uninterrupted.progress
    assert (resumed.progress.loss_scale is not None) == (name == "fp16")


def test_idle_expert_state_is_restored_and_a_branch_may_freeze_and_unfreeze(runs, root):
    before, after = read_tensors(root, "idle", 4), read_tensors(root, "late", 1)
    stored = {name: tensor for name, tensor in before.items() if not name.startswith("weights/")}
    assert not stored["exp_avg/layers.0.mlp.experts.up_proj.weight"].any(1).all()
    loaded = harness.assemble_tensors(rank["moments"] for rank in runs[1]["late"])
    expected = {name: tensor for name, tensor in stored.items() if "lm_head" not in name}
    harness.assert_identical(loaded, expected)
    assert torch.equal(before["weights/lm_head.weight"], after["weights/lm_head.weight"])
    unfrozen = harness.assemble_tensors(rank["moments"] for rank in runs[1]["unfrozen"])
    assert not unfrozen["exp_avg/lm_head.weight"].any()
    assert torch.equal(unfrozen["exp_avg/norm.weight"], after["exp_avg/norm.weight"])


def test_a_branch_may_add_adapters(runs, root):
    assert runs[1]["adapted"]
    before, after = read_tensors(root, "moved", 4), read_tensors(root, "adapted", 1)
    assert all(torch.equal(before[name], after[name]) for name in before if "weights/" in name)
    assert after["weights/layers.0.mlp.up_proj.lora_B.weight"].any()


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("wider", "lora_A.weight of shape [2, 32]"),
        ("incomplete", "lacks all or part of the tensor exp_avg/norm.weight"),
        ("pattern", "embed_token matches nothing; did you mean embed_tokens?"),
        ("nothing", "leaves nothing to train"),
    ],
)
def test_incompatible_state_and_freeze_patterns_are_refused(runs, name, message):
    assert message in runs[1][name][0]


@pytest.mark.parametrize("name", ADDED_TOKEN_CASES)
def test_added_tokens_start_from_their_former_tokens_and_train_with_lora(runs, root, name):
    source_weights = load_file(root / f"{name}-base/model.safetensors")
    added_tokens = harness.prepare_job(runs[0][name]).model.added_tokens
    assert [len(ids) for ids in added_tokens.values()] == [3, 4]
    for stored in {"model.embed_tokens.weight", "lm_head.weight"} & source_weights.keys():
        parameter_name = stored.removeprefix("model.")
        full, lora = (
            {
                key: harness.assemble_tensors(rank[key] for rank in runs[1][case])
                for key in ("initial", "gradients")
            }
            for case in ((name, "full"), name)
        )
        means = [
            source_weights[stored][list(ids)].mean(0, keepdim=True) for ids in added_tokens.values()
        ]
        assert torch.equal(
            full["initial"][parameter_name], torch.cat([source_weights[stored], *means])
        )
        for key in full:
            rows = lora[key][parameter_name.replace("weight", "added")]
            torch.testing.assert_close(rows, full[key][parameter_name][257:], rtol=0, atol=1e-5)


def test_a_branch_that_freezes_the_head_loads_the_added_rows_from_it(runs, root):
    initial = harness.assemble_tensors(rank["initial"] for rank in runs[1]["added-late"])
    rows = initial["lm_head.added"]
    assert torch.equal(
        rows, read_tensors(root, "untied-tp-full", 1)["weights/lm_head.weight"][257:]
    )


@pytest.mark.parametrize("name", [*LORA_CASES, *ADDED_TOKEN_CASES])
def test_merged_and_adapter_exports_have_the_trained_loss(runs, root, name, monkeypatch):
    monkeypatch.setattr(hub_export, "_READ_BATCH_ELEMENTS", 500)
    settings = runs[0][name]
    assert runs[1][name]
    merged_directory = shardwright.export(root / name, root / f"{name}-merged", 3, "float32")
    adapter_directory = shardwright.export(
        root / name, root / f"{name}-adapter", 3, "float32", adapter=True
    )
    rows = harness.prepare_job(settings).samples["train"].read_rows(range(21, 28), 7)
    adapted = peft.AutoPeftModelForCausalLM.from_pretrained(
        adapter_directory, attn_implementation="eager"
    )
    trained = harness.read_metrics(root / name)[3]["loss"]  # step 4's, with the weights of step 3
    for model in (oracle.load_model(merged_directory), adapted):
        assert oracle.compute_mean_loss(model, rows)[0].item() == pytest.approx(trained, abs=1e-5)
    with adapted.disable_adapter():
        assert oracle.compute_mean_loss(adapted, rows)[0].item() != pytest.approx(trained, abs=1e-3)


def test_only_a_lora_run_has_an_adapter(runs, root):
    with pytest.raises(InputError, match="has no adapter"):
        shardwright.export(root / "moved", root / "none", adapter=True)
