"""BERT's masked-language-model task, on sequences of consecutive token ids.

The head shares its matrix with the embedding, and the next-sentence head is never used.
"""

import torch
import torch.nn.functional as F
from transformers import BertConfig, BertForPreTraining

import shardwright

MASK_ID = 0
NO_TARGET = -100


def build_model(hidden_size=64, layer_count=2, vocab_size=100, dropout=0.1):
    sizes = {
        "hidden_size": hidden_size,
        "intermediate_size": 4 * hidden_size,
        "vocab_size": vocab_size,
    }
    dropout_rates = {"hidden_dropout_prob": dropout, "attention_probs_dropout_prob": dropout}
    return BertForPreTraining(
        BertConfig(num_hidden_layers=layer_count, num_attention_heads=4, **sizes, **dropout_rates)
    )


class CountingDataset(torch.utils.data.Dataset):
    """Masks are drawn for each sample, so they are the same on any number of ranks."""

    def __init__(self, count, length=16, vocab_size=100):
        self.count = count
        self.length = length
        self.vocab_size = vocab_size

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        ids = 1 + torch.arange(index, index + self.length) % (self.vocab_size - 1)
        is_masked = torch.rand(self.length) < 0.15
        return {
            "ids": ids.masked_fill(is_masked, MASK_ID),
            "labels": ids.masked_fill(~is_masked, NO_TARGET),
        }


def compute_loss(model, batch):
    logits = model(batch["ids"]).prediction_logits.flatten(0, 1)
    labels = batch["labels"].flatten()
    return F.cross_entropy(logits, labels, reduction="sum"), (labels != NO_TARGET).sum()


if __name__ == "__main__":
    shardwright.fit(
        build_model,
        CountingDataset(8192),
        compute_loss,
        valid=CountingDataset(256),
        optim={"lr": 3e-3},
    )
