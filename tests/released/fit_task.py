"""The model, dataset and loss of the released `fit` run."""

import torch
from torch import nn


def build_model():
    blocks = (nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Tanh()) for _ in range(2))
    return nn.Sequential(*blocks, nn.Dropout(0.25), nn.Linear(4, 1))


class NoisyDataset:
    """The noise depends on the seed that the loader sets for each sample."""

    def __len__(self):
        return 20

    def __getitem__(self, index):
        features = torch.arange(1.0, 5.0).mul(index).sin()
        return features + 0.1 * torch.rand(4), features.sum(0, keepdim=True)


def compute_loss(model, batch):
    features, targets = batch
    return (model(features) - targets).square().sum(), len(targets)
