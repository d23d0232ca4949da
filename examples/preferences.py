"""Preference tuning (DPO), in a custom training loop. For several ranks, run it with torchrun.

The frozen reference is part of the module, so it is sharded too. It has no optimizer state.
"""

import copy

import torch
import torch.nn.functional as F
from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM

import shardwright

BETA = 0.1
PROMPT_LENGTH = 4
VOCAB_SIZE = 50


def build_model():
    sizes = {"hidden_size": 32, "intermediate_size": 64, "vocab_size": VOCAB_SIZE}
    config = AutoConfig.for_model("llama", num_hidden_layers=2, num_attention_heads=2, **sizes)
    policy = AutoModelForCausalLM.from_config(config)
    reference = copy.deepcopy(policy).requires_grad_(False).eval()
    return nn.ModuleDict({"policy": policy, "reference": reference})


def build_dataset(count):
    """Of two completions of a prompt, the one with even token ids is chosen."""
    generator = torch.Generator().manual_seed(0)
    rejected = torch.randint(VOCAB_SIZE, (count, 3 * PROMPT_LENGTH), generator=generator)
    chosen = torch.cat([rejected[:, :PROMPT_LENGTH], rejected[:, PROMPT_LENGTH:] // 2 * 2], 1)
    return torch.utils.data.TensorDataset(chosen, rejected)


def compute_margin(model, chosen, rejected):
    ids = torch.cat([chosen, rejected])
    logits = model(ids, use_cache=False).logits[:, PROMPT_LENGTH - 1 : -1]
    log_probs = -F.cross_entropy(logits.mT, ids[:, PROMPT_LENGTH:], reduction="none").sum(1)
    chosen_log_probs, rejected_log_probs = log_probs.chunk(2)
    return chosen_log_probs - rejected_log_probs


def compute_loss(model, batch):
    with torch.no_grad():
        reference_margin = compute_margin(model["reference"], *batch)
    policy_margin = compute_margin(model["policy"], *batch)
    return -F.logsigmoid(BETA * (policy_margin - reference_margin)).sum(), len(policy_margin)


if __name__ == "__main__":
    with shardwright.start(
        build_model(), build_dataset(4096), compute_loss, run={"dir": "runs/dpo"}
    ) as session:
        for batches in session:
            if session.step(*batches)["loss"] < 0.3:
                break
