"""The FLOP count behind MFU."""

import pytest

from shardwright.architectures.config_reader import parse_model_config
from shardwright.layout.flops import count_sequence_flops
from shardwright.layout.model_flops import ModelFlops
from shardwright.settings.load import load_settings
from tests.support import harness, model_configs

LENGTH = 16
BLOCK_WEIGHTS = 2 * 32 * 32 + 2 * 32 * 16 + 3 * 32 * 48
HEAD_WEIGHTS = 32 * harness.VOCAB_SIZE
ATTENTION_FORWARD_FLOPS = 2 * 4 * (8 + 8) * LENGTH * (LENGTH + 1) // 2  # of one layer


def count_flops(config, settings):
    return ModelFlops(parse_model_config(config, ""), load_settings(settings, {})).count_sequence(
        LENGTH
    )


@pytest.mark.parametrize("architecture", model_configs.ARCHITECTURES)
def test_full_training_counts_six_flops_per_weight_under_any_layout(architecture):
    config = harness.BASE_CONFIG | model_configs.ARCHITECTURES[architecture]
    expected = count_sequence_flops(parse_model_config(config, ""), LENGTH)
    assert count_flops(config, {"parallel.tp": 2, "parallel.ep": 2}) == expected


def test_lora_counts_four_flops_per_frozen_weight():
    adapter_weights = 4 * 2 * (32 + 32)
    flops_per_token = 4 * (4 * BLOCK_WEIGHTS + HEAD_WEIGHTS) + 6 * adapter_weights
    actual = count_flops(harness.BASE_CONFIG, {"lora.rank": 2, "lora.targets": ["q_proj"]})
    assert actual == LENGTH * flops_per_token + 4 * 3 * ATTENTION_FORWARD_FLOPS


def test_layers_below_every_trained_weight_count_only_forward():
    flops_per_token = 2 * BLOCK_WEIGHTS + 6 * (3 * BLOCK_WEIGHTS + HEAD_WEIGHTS)
    actual = count_flops(harness.BASE_CONFIG, {"model.freeze": ["embed_tokens", "layers.0"]})
    assert actual == LENGTH * flops_per_token + (1 + 3 * 3) * ATTENTION_FORWARD_FLOPS
