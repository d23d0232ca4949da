"""A real model from the hub, from download to export."""

import inspect

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig

import shardwright

pytestmark = pytest.mark.hub

MODEL_NAME = "HuggingFaceTB/SmolLM2-135M"


def compute_reference_loss(source, text):
    tokenizer = AutoTokenizer.from_pretrained(source)
    ids = torch.tensor([[*tokenizer(text).input_ids, tokenizer.eos_token_id]])
    model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    with torch.no_grad():
        return model(ids, labels=ids).loss.item(), ids.numel() - 1


def test_smollm2_trains_and_exports(tmp_path):
    text = inspect.getdoc(inspect)[:600] + " In 2024, 12345 cafés."
    (tmp_path / "text.txt").write_text(text)
    data = {"train": tmp_path / "text.txt", "valid": tmp_path / "text.txt", "seq_len": 256}
    settings = {
        "model.source": MODEL_NAME,
        "data": data,
        "train": {"precision": "fp32", "device": "cpu"},
    }
    before = shardwright.evaluate(settings)
    loss, token_count = compute_reference_loss(MODEL_NAME, text)
    assert (before.loss, before.tokens) == (pytest.approx(loss, abs=1e-4), token_count)

    run = {"dir": tmp_path / "run"}
    result = shardwright.train(settings, run=run, train={"steps": 2}, parallel={"ranks": 2})
    assert result.valid_loss < before.loss - 0.05
    output_directory = shardwright.export(result.run_dir, tmp_path / "out", dtype="float32")
    assert compute_reference_loss(output_directory, text) == (
        pytest.approx(result.valid_loss, abs=1e-4),
        token_count,
    )
    assert GenerationConfig.from_pretrained(output_directory) == GenerationConfig.from_pretrained(
        MODEL_NAME
    )
