"""Models without a native architecture train as in `transformers`, and export completely."""

import json
import logging
import shutil

import pytest
import torch
import torch.nn.functional as F
import transformers
from safetensors.torch import load_file, save_file

import shardwright
from shardwright import InputError
from shardwright.checkpoint.full_model import build_transformers_model
from shardwright.training.huggingface import isolation, task
from shardwright.training.huggingface.isolation import Batching
from tests.support import harness, oracle

SMALL_CONFIG = {"num_hidden_layers": 2, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
MAMBA_SIZES = {"mamba_n_heads": 4, "mamba_d_head": 16, "mamba_d_state": 8, "mamba_chunk_size": 8}
LONGROPE = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [4.0] * 4}
CONFIGS = {
    "gpt_neox": {},
    "bloom": {},
    "mamba": {},
    "bert": {},
    "olmoe": {"num_experts": 4, "num_experts_per_tok": 2, "router_aux_loss_coef": 1.0},
    "falcon_h1": {**MAMBA_SIZES, "mamba_d_ssm": 64, "head_dim": 8},
    "granitemoehybrid": {
        **MAMBA_SIZES,
        "layer_types": ["mamba", "attention"],
        "num_local_experts": 4,
        "shared_intermediate_size": 16,
        "router_aux_loss_coef": 1.0,
    },
    "nemotron_h": {
        "layers_block_type": ["mamba", "attention"],
        "mamba_num_heads": 4,
        "mamba_head_dim": 16,
        "ssm_state_size": 8,
        "n_groups": 1,
        "chunk_size": 8,
        "head_dim": 8,
    },
    # Its frequencies change when the longest position of a batch passes 16.
    "phi3": {"rope_parameters": LONGROPE, "original_max_position_embeddings": 16},
    # It mixes documents only through summaries of blocks of 128 tokens.
    "deepseek_v4": {
        "layer_types": ["heavily_compressed_attention"] * 2,
        "max_position_embeddings": 512,
        "num_key_value_heads": 1,
        "head_dim": 16,
        "q_lora_rank": 16,
        "o_lora_rank": 8,
        "o_groups": 2,
        "qk_rope_head_dim": 8,
        "n_routed_experts": 4,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 16,
        "mlp_layer_types": ["moe"] * 2,
        "router_aux_loss_coef": 0.0,
    },
    # With one indexer head, many scores tie at zero, so the selected keys depend on the length.
    "deepseek_v32": {
        "num_key_value_heads": 4,
        "q_lora_rank": 16,
        "kv_lora_rank": 16,
        "v_head_dim": 8,
        "qk_rope_head_dim": 4,
        "qk_nope_head_dim": 4,
        "first_k_dense_replace": 2,
        "index_head_dim": 8,
        "index_n_heads": 1,
        "index_topk": 12,
    },
}
LLAMA4 = {
    "text_config": {
        **{key: value for key, value in harness.BASE_CONFIG.items() if key != "model_type"},
        **SMALL_CONFIG,
        "head_dim": 8,
        "intermediate_size_mlp": 48,
        "num_local_experts": 2,
    },
    "vision_config": {
        "hidden_size": 16,
        "intermediate_size": 64,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "image_size": 28,
        "vision_output_dim": 16,
        "projector_input_dim": 16,
        "projector_output_dim": 16,
    },
}
PROCESSOR = {"image_processor_type": "Llama4ImageProcessor", "max_patches": 4}
# By model type, the ZeRO stage and the micro-batch.
LAYOUTS = {"bloom": (3, 2), "olmoe": (3, 1), "granitemoehybrid": (0, 3)}


def save_model(directory, model_type, **changes):
    """Return the directory, with the config as `save_pretrained` writes it."""
    values = {
        **harness.BASE_CONFIG,
        **SMALL_CONFIG,
        **CONFIGS[model_type],
        **changes,
        "model_type": model_type,
    }
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(**values)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(directory)
    return directory


def edit_weights(directory, changes):
    path = directory / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    save_file(tensors | changes, path, {"format": "pt"})


def compute_reference_loss(model, rows, balance_weight=0.0):
    """Return the mean loss, and the balance loss, with each document run alone."""
    total, balance = 0, 0
    options = {"output_router_logits": True} if balance_weight else {}
    for documents in oracle.split_documents(rows):
        outputs = [model(tokens[None], use_cache=False, **options) for tokens, _ in documents]
        targets = torch.cat([targets for _, targets in documents])
        logits = torch.cat([output.logits[0] for output in outputs])
        total = total + F.cross_entropy(logits, targets, reduction="sum")
        if balance_weight:
            layers = zip(*(output.router_logits for output in outputs), strict=True)
            losses = [
                transformers.models.olmoe.modeling_olmoe.load_balancing_loss_func(
                    (torch.cat(layer),), num_experts=4, top_k=2
                )
                for layer in layers
            ]
            balance = balance + balance_weight * sum(losses) / len(losses) * (targets >= 0).sum()
    count = int((rows.targets >= 0).sum())
    return total / count, balance / count


def get_gradients(model):
    return {
        name: torch.zeros_like(weight) if weight.grad is None else weight.grad
        for name, weight in model.named_parameters()
    }


@pytest.fixture
def prepare_job(inputs, tmp_path):
    def prepare(source, **changes):
        run = {"model.source": str(source), "run.dir": str(tmp_path / "run")}
        return harness.prepare_job({**inputs, **run, **changes})

    return prepare


@pytest.mark.parametrize(
    ("model_type", "row_length", "batching"),
    [
        ("gpt_neox", 40, Batching.PACKED),
        ("deepseek_v4", 40, Batching.PACKED),
        ("deepseek_v4", 400, Batching.PADDED),
        ("mamba", 40, Batching.PADDED),
        ("falcon_h1", 40, Batching.PADDED),
        ("nemotron_h", 40, Batching.PADDED),
        ("phi3", 40, Batching.PADDED),
        ("deepseek_v32", 60, Batching.UNPADDED),
    ],
)
def test_packed_documents_have_the_gradients_of_separate_documents(
    prepare_job, tmp_path, model_type, row_length, batching
):
    source = save_model(tmp_path / "model", model_type)
    lengths = [row_length // 2, row_length // 2, row_length // 2 - 5, 1, 4, row_length // 2]
    data = {"data.train": str(harness.make_data(tmp_path / "data.jsonl", lengths))}
    job = prepare_job(source, **data, **{"data.seq_len": row_length, "train.global_batch": 2})
    rows = job.samples["train"].read_rows(range(2), 2)
    custom_task = task.build_transformers_task(job)
    model, reference = custom_task.model(), oracle.load_model(source)
    assert custom_task.loss.batching is batching

    total, count = custom_task.loss(
        model, {name: torch.from_numpy(array) for name, array in rows._asdict().items()}
    )
    (total / count).backward()
    expected, _ = compute_reference_loss(reference, rows)
    expected.backward()
    assert (total / count).item() == pytest.approx(expected.item(), abs=1e-5)
    torch.testing.assert_close(get_gradients(model), get_gradients(reference), rtol=0, atol=1e-5)


def test_the_probe_detects_mixing_in_zero_initialized_layers(tmp_path):
    model = oracle.load_model(save_model(tmp_path, "mamba"))
    projections = [layer.mixer.out_proj.weight.detach().zero_() for layer in model.backbone.layers]
    assert isolation.choose_batching(model, 16, torch.device("cpu")) is Batching.PADDED
    assert not any(weight.any() for weight in projections)


def test_the_probe_leaves_the_model_on_the_host(tmp_path):
    model = oracle.load_model(save_model(tmp_path, "gpt_neox"))
    with isolation._RunOnDevice(torch.device("meta")):
        hidden = model.gpt_neox.layers[0].mlp(model.gpt_neox.embed_in(torch.arange(4)[None]))
    assert hidden.is_meta
    assert not any(weight.is_meta for weight in model.parameters())


def test_a_non_causal_model_is_refused(prepare_job, tmp_path):
    job = prepare_job(save_model(tmp_path / "model", "bert"))
    with pytest.raises(InputError, match="not causal"):
        task.build_transformers_task(job).model()


@pytest.mark.parametrize(
    ("settings", "weight"),
    [({}, 2.0), ({"moe.balance_weight": 0.5}, 0.5), ({"moe.balance": "none"}, None)],
)
def test_the_settings_override_the_balance_weight(prepare_job, tmp_path, settings, weight):
    custom_task = task.build_transformers_task(
        prepare_job(save_model(tmp_path / "model", "olmoe"), **settings)
    )
    custom_task.model()
    assert (custom_task.loss.balance and custom_task.loss.balance.weight) == weight


def test_ignored_dropout_rates_and_loss_weights_are_logged(prepare_job, tmp_path, caplog):
    rates = {"hidden_dropout": 0.1, "attention_dropout": 0.2, "z_loss_coefficient": 0.3}
    with caplog.at_level(logging.INFO, "shardwright"):
        prepare_job(save_model(tmp_path / "model", "gpt_neox", **rates))
    assert all(f"{key} = {rate}" in caplog.text for key, rate in rates.items())


def test_dropout_is_set_in_nested_configs(tmp_path):
    config = {"model_type": "mpt", "d_model": 16, "n_heads": 2, "n_layers": 1, "vocab_size": 32}
    build_transformers_model(config).save_pretrained(tmp_path)
    model = build_transformers_model(config, [tmp_path / "model.safetensors"], dropout=0.25)
    assert model.transformer.blocks[0].attn.attn_dropout_p == 0.25


DENSE_MODULE = "gpt_neox.layers.0.attention.dense"


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (
            {f"{DENSE_MODULE}.weight": torch.ones(32, 32).to(torch.float8_e4m3fn)},
            "F8_E4M3, a quantized",
        ),
        ({f"{DENSE_MODULE}.weight": torch.ones(32, 32, dtype=torch.int8)}, "int8, a quantized"),
        (
            {f"{DENSE_MODULE}.weight_scale_inv": torch.ones(1, 1)},
            "does not define .*weight_scale_inv",
        ),
        ({"gpt_neox.layers.2.attention.dense.bias": torch.ones(32)}, "does not define .*layers.2"),
    ],
)
def test_weights_that_would_load_wrongly_are_refused(tmp_path, changes, message):
    edit_weights(save_model(tmp_path, "gpt_neox"), changes)
    config = json.loads((tmp_path / "config.json").read_text())
    with pytest.raises(InputError, match=message):
        build_transformers_model(config, [tmp_path / "model.safetensors"])


@pytest.fixture(scope="module")
def runs(inputs, tmp_path_factory):
    """By case, the settings and each rank's results."""
    root = tmp_path_factory.mktemp("transformers")
    settings = {}

    def build_settings(name, source):
        run = {"model.source": str(source), "run.dir": str(root / name), "train.steps": 1}
        return {**inputs, **harness.PLAIN_SGD, **run}

    for model_type, (zero, micro_batch) in LAYOUTS.items():
        source = save_model(root / f"{model_type}-source", model_type)
        layout = {"parallel.zero": zero, "train.micro_batch": micro_batch}
        settings[model_type] = build_settings(model_type, source) | layout

    source = root / "llama4-source"
    config = transformers.Llama4Config(**LLAMA4)
    transformers.Llama4ForConditionalGeneration(config).save_pretrained(source)
    edit_weights(source, {"mtp.scalar": torch.tensor(3), "mtp.vector": torch.ones(3).half()})
    processor = PROCESSOR | {"auto_map": {"AutoImageProcessor": "code.Processor"}}
    (source / "preprocessor_config.json").write_text(json.dumps(processor))
    settings["llama4"] = build_settings("llama4", source) | {"train.steps": 2}
    cases = {name: (harness.run_training, settings[name]) for name in settings}
    # The second step resumes without the source.
    cases["llama4"] = harness.run_training, settings["llama4"] | {"train.stop_after": 1}
    cases["llama4-resumed"] = harness.run_training, {"run.dir": str(root / "llama4")}
    settings["llama4-random"] = build_settings("llama4-random", source) | {"model.init": "random"}
    cases["llama4-random"] = harness.run_training, settings["llama4-random"]
    return settings, harness.run_on_ranks(2, cases)


@pytest.mark.parametrize("model_type", LAYOUTS)
def test_ranks_have_the_gradients_of_one_process_with_the_balance_loss(runs, model_type):
    settings, results = runs[0][model_type], runs[1][model_type]
    reference = oracle.load_model(settings["model.source"])
    rows = harness.prepare_job(settings).samples["train"].read_rows(range(7), 7)
    weight = CONFIGS[model_type].get("router_aux_loss_coef", 0.0)
    loss, balance_loss = compute_reference_loss(reference, rows, weight)
    (loss + balance_loss).backward()
    assert harness.read_metrics(settings["run.dir"])[0]["loss"] == pytest.approx(
        loss.item(), abs=1e-5
    )
    gradients = harness.assemble_tensors(rank["gradients"] for rank in results)
    torch.testing.assert_close(gradients, get_gradients(reference), rtol=0, atol=1e-5)


def test_a_config_with_an_infinity_exports(runs, tmp_path):
    settings, results = runs[0]["granitemoehybrid"], runs[1]["granitemoehybrid"]
    exported = oracle.load_model(shardwright.export(settings["run.dir"], tmp_path, dtype="float32"))
    assert exported.config.time_step_limit[1] == float("inf")
    trained = harness.assemble_tensors(rank["weights"] for rank in results)
    harness.assert_identical(dict(exported.named_parameters()), trained)


def test_a_multimodal_export_has_every_tensor_and_needs_no_source(runs, tmp_path):
    settings, results = runs[0]["llama4"], runs[1]["llama4-resumed"]
    source = shutil.move(settings["model.source"], tmp_path / "moved")
    output = shardwright.export(settings["run.dir"], tmp_path / "out", dtype="float32")

    before, after = (load_file(path / "model.safetensors") for path in (source, output))
    assert before.keys() == after.keys()
    unused = [name for name in before if not name.startswith("language_model.")]
    assert all(after[name].dtype == before[name].dtype for name in unused)
    harness.assert_identical(
        *({name: tensors[name] for name in unused} for tensors in (before, after))
    )
    (class_name,) = json.loads((output / "config.json").read_text())["architectures"]
    model, loading_info = getattr(transformers, class_name).from_pretrained(
        output, output_loading_info=True
    )
    assert (class_name, loading_info["missing_keys"]) == ("Llama4ForConditionalGeneration", set())
    trained = harness.assemble_tensors(rank["weights"] for rank in results)
    harness.assert_identical(dict(model.language_model.named_parameters()), trained)
    assert json.loads((output / "preprocessor_config.json").read_text()) == PROCESSOR


def test_an_export_without_the_vision_tower_names_the_text_class(runs, tmp_path):
    assert runs[1]["llama4-random"]
    output = shardwright.export(runs[0]["llama4-random"]["run.dir"], tmp_path)
    assert json.loads((output / "config.json").read_text())["architectures"] == [
        "Llama4ForCausalLM"
    ]
    _, loading_info = transformers.Llama4ForCausalLM.from_pretrained(
        output, output_loading_info=True
    )
    assert not any(loading_info.values())
