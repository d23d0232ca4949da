"""Images and captions, matched as in CLIP. Each rank's samples are negatives for the others."""

import torch
import torch.nn.functional as F
from torch import nn

import shardwright

VOCAB_SIZE = 12


class TwoTowers(nn.Module):
    def __init__(self, hidden_size=32):
        super().__init__()
        self.patches = nn.Conv2d(1, hidden_size, 4, 4)
        self.words = nn.Embedding(VOCAB_SIZE, hidden_size)
        layers = [
            nn.TransformerEncoderLayer(hidden_size, 2, 2 * hidden_size, 0, batch_first=True)
            for _ in range(4)
        ]
        self.image, self.text = nn.Sequential(*layers[:2]), nn.Sequential(*layers[2:])
        self.log_scale = nn.Parameter(torch.tensor(2.0))

    def encode_images(self, images):
        return F.normalize(self.image(self.patches(images).flatten(2).mT).mean(1))

    def encode_texts(self, texts):
        return F.normalize(self.text(self.words(texts)).mean(1))


def build_dataset(count):
    """An image has four patches, and its caption has the id of each."""
    generator = torch.Generator().manual_seed(0)
    patches = torch.randn(VOCAB_SIZE, 4, 4, generator=generator)
    texts = torch.randint(VOCAB_SIZE, (count, 4), generator=generator)
    return torch.utils.data.TensorDataset(patches[texts].view(count, 1, 16, 4), texts)


def compute_loss(model, batch):
    images, texts = model.encode_images(batch[0]), model.encode_texts(batch[1])
    loss_sum = 0
    for queries, local_keys in ((images, texts), (texts, images)):
        keys, local_offset = shardwright.gather(local_keys)
        labels = local_offset + torch.arange(len(queries), device=queries.device)
        loss_sum += F.cross_entropy(
            model.log_scale.exp() * queries @ keys.T, labels, reduction="sum"
        )
    return loss_sum / 2, len(images)


if __name__ == "__main__":
    shardwright.fit(TwoTowers(), build_dataset(8192), compute_loss, train={"global_batch": 64})
