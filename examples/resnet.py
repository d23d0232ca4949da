"""A ResNet that classifies the direction of stripes.

Batch norm normalizes each micro-batch separately. Its running statistics are averaged over the
ranks after every step.
"""

import torch
import torch.nn.functional as F
from transformers import ResNetConfig, ResNetForImageClassification

import shardwright

CLASS_COUNT = 4


def build_model(embedding_size=16, depth=1):
    sizes = [embedding_size, 2 * embedding_size, 4 * embedding_size, 8 * embedding_size]
    options = {"embedding_size": embedding_size, "hidden_sizes": sizes, "depths": [depth] * 4}
    return ResNetForImageClassification(
        ResNetConfig(layer_type="basic", num_labels=CLASS_COUNT, **options)
    )


class StripeDataset(torch.utils.data.Dataset):
    def __init__(self, count, size=64):
        self.count = count
        self.size = size

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        label = index % CLASS_COUNT
        coordinates = torch.arange(self.size)
        angle = torch.tensor(torch.pi * label / CLASS_COUNT)
        waves = (coordinates[:, None] * angle.cos() + coordinates * angle.sin()).sin()
        return waves + torch.randn(3, self.size, self.size), label


def compute_loss(model, batch):
    images, labels = batch
    return F.cross_entropy(model(images).logits, labels, reduction="sum"), len(labels)


if __name__ == "__main__":
    model = build_model()
    shardwright.fit(
        model,
        StripeDataset(2048),
        compute_loss,
        valid=StripeDataset(128),
        train={"global_batch": 32},
    )
    images, labels = torch.utils.data.default_collate(
        [StripeDataset(64)[index] for index in range(64)]
    )
    print(f"accuracy {(model.eval()(images).logits.argmax(1) == labels).float().mean():.0%}")
