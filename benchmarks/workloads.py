"""The benchmark models, and the input files and settings that train them."""

import json
from typing import NamedTuple

import numpy as np


class Workload(NamedTuple):
    config: dict
    seq_len: int
    sequences_per_rank: int  # in each step
    peer_micro_batch: int


def build_llama_config(
    layer_count, hidden_size, intermediate_size, head_count, kv_head_count, vocab_size, tied=False
):
    return {
        "model_type": "llama",
        "num_hidden_layers": layer_count,
        "hidden_size": hidden_size,
        "intermediate_size": intermediate_size,
        "num_attention_heads": head_count,
        "num_key_value_heads": kv_head_count,
        "vocab_size": vocab_size,
        "tie_word_embeddings": tied,
        "rms_norm_eps": 1e-5,
        "max_position_embeddings": 8192,
    }


def build_mixtral_config(expert_count, top_k, *llama_sizes):
    return build_llama_config(*llama_sizes) | {
        "num_local_experts": expert_count,
        "num_experts_per_tok": top_k,
        "sliding_window": None,
        "model_type": "mixtral",
    }


def build_qwen3_30b_a3b_config(layer_count):
    return build_llama_config(layer_count, 2048, 6144, 32, 4, 151936) | {
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "norm_topk_prob": True,
        "moe_intermediate_size": 768,
        "head_dim": 128,
        "model_type": "qwen3_moe",
    }


WORKLOADS = {
    "dense-58m": Workload(build_llama_config(8, 512, 1536, 8, 4, 32000), 512, 4, 4),
    "deep-135m": Workload(build_llama_config(30, 576, 1536, 9, 3, 49152, tied=True), 1024, 1, 1),
    "long-21m": Workload(build_llama_config(4, 512, 1536, 8, 4, 8192), 4096, 1, 1),
    "moe-62m": Workload(build_mixtral_config(16, 2, 4, 512, 512, 8, 4, 8192), 512, 4, 4),
    # Held out: no default was tuned on this workload.
    "odd-40m": Workload(build_llama_config(6, 640, 1792, 5, 1, 19997, tied=True), 768, 2, 2),
    "gpu-moe": Workload(build_mixtral_config(32, 4, 8, 2048, 1024, 16, 4, 49152), 4096, 16, 4),
    "gpu-30b-a3b-cut": Workload(build_qwen3_30b_a3b_config(4), 4096, 16, 2),
    "gpu-58m": Workload(build_llama_config(8, 512, 1536, 8, 4, 32000), 512, 128, 128),
    "gpu-1b": Workload(build_llama_config(16, 2048, 8192, 32, 8, 128256, tied=True), 4096, 16, 4),
    "gpu-8b-cut": Workload(build_llama_config(8, 4096, 14336, 32, 8, 128256), 8192, 8, 1),
    "gpu-8b": Workload(build_llama_config(32, 4096, 14336, 32, 8, 128256), 8192, 8, 1),
}


def write_inputs(workload, directory, rank_count, step_count, mean_document_length=None):
    """Write the config and random documents to `directory`, and return settings that train on them.

    Each document fills a sequence, unless `mean_document_length` requests random lengths.
    """
    (directory / "config.json").write_text(json.dumps(workload.config))
    generator = np.random.default_rng(0)
    global_batch = rank_count * workload.sequences_per_rank
    remaining_tokens = step_count * global_batch * workload.seq_len
    with (directory / "data.jsonl").open("w") as file:
        while remaining_tokens:
            length = workload.seq_len
            if mean_document_length:
                length = generator.geometric(1 / mean_document_length)
            length = min(length, remaining_tokens)
            ids = generator.integers(workload.config["vocab_size"], size=length)
            print(json.dumps({"input_ids": ids.tolist()}), file=file)
            remaining_tokens -= len(ids)
    return {
        "run.dir": str(directory / "run"),
        "model.source": str(directory),
        "data.train": str(directory / "data.jsonl"),
        "data.seq_len": workload.seq_len,
        "data.cache": str(directory / "cache"),
        "train.steps": step_count,
        "train.global_batch": global_batch,
        "train.compile": "on",
        "optim.lr": 3e-4,
        "optim.schedule": "constant",
        "parallel.ranks": rank_count,
        "checkpoint.every": 0,
    }
