"""Configs are read as `transformers` reads them."""

import json

import pytest
from transformers import AutoConfig

from shardwright.architectures.config_reader import parse_model_config
from shardwright.errors import InputError
from tests.support import harness, model_configs

LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 4.0, "high_freq_factor": 1.0}


@pytest.fixture
def parse_configs(tmp_path):
    def parse_both(architecture, **changes):
        config = {**harness.BASE_CONFIG, **model_configs.ARCHITECTURES[architecture], **changes}
        (tmp_path / "config.json").write_text(json.dumps(config))
        return parse_model_config(config, ""), AutoConfig.from_pretrained(tmp_path)

    return parse_both


@pytest.mark.parametrize("layer_types", [None, ["full_attention", "sliding_attention"] * 2])
def test_mistral_has_windows_by_layer(parse_configs, layer_types):
    config, reference = parse_configs("mistral", layer_types=layer_types, head_dim=8)
    assert reference.model_type == "ministral"
    assert config.sliding_windows == tuple(
        5 if layer_type == "sliding_attention" else 0 for layer_type in reference.layer_types
    )


def test_gpt2_ignores_the_keys_of_other_architectures(parse_configs):
    llama_keys = {"intermediate_size": 48, "hidden_act": "silu", "rms_norm_eps": 0.1}
    config, reference = parse_configs("gpt2", **llama_keys, num_key_value_heads=2, head_dim=4)
    assert (reference.n_inner, reference.activation_function) == (None, "gelu_new")
    assert (config.norm_eps, config.hidden_size) == (reference.layer_norm_epsilon, reference.n_embd)
    assert config == parse_configs("gpt2")[0]


def test_deepseek_always_routes_by_sigmoid(parse_configs):
    assert parse_configs("deepseek_v3", scoring_func=None)[0].experts.uses_sigmoid
    assert not parse_configs("mixtral", scoring_func="sigmoid")[0].experts.uses_sigmoid


@pytest.mark.parametrize(
    ("architecture", "changes", "message"),
    [
        ("gpt2", {"n_embd": 64}, "hidden_size and n_embd name the same setting"),
        ("mixtral", {"num_experts": 8}, "num_local_experts and num_experts name the same"),
        ("deepseek_v3", {"kv_lora_rank": 0}, "kv_lora_rank = 0 is not supported"),
        ("llama", {"rope_scaling": LLAMA3}, "high_freq_factor must not be below"),
        ("llama", {"transformers_weights": "ema.safetensors"}, "transformers_weights"),
    ],
)
def test_a_config_that_transformers_reads_differently_is_refused(architecture, changes, message):
    with pytest.raises(InputError, match=message):
        parse_model_config(
            {**harness.BASE_CONFIG, **model_configs.ARCHITECTURES[architecture], **changes}, ""
        )
