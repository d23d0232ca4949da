"""Rotary position embedding, with the frequency scalings that extend a model's context."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from shardwright.architectures.model_config import RopeConfig


class RotaryAngles(NamedTuple):
    """The cosines and sines of each token's rotation angles, always in fp32."""

    cos: Tensor  # [T, 1, 1, dim / 2]
    sin: Tensor  # [T, 1, 2, dim / 2], negative for the first of each pair


def compute_frequencies(rope: RopeConfig, dim: int) -> Tensor:
    """Return each pair's radians per position, [dim / 2] in fp32 on the CPU."""
    pair_indices = torch.arange(dim // 2, dtype=torch.float32, device="cpu")
    base = 1.0 / rope.theta ** (2 * pair_indices / dim)
    if rope.kind == "linear":
        return base / rope.factor
    if rope.kind == "llama3":
        rotations = rope.original_context_length * base / (2 * math.pi)
        rotation_range = rope.max_rotations - rope.min_rotations
        unscaled_fraction = ((rotations - rope.min_rotations) / rotation_range).clamp(0, 1)
    elif rope.kind == "yarn":  # interpolates by pair index, not by rotation count
        low, high = (
            dim / 2 * math.log(rope.original_context_length / (2 * math.pi * rotations), rope.theta)
            for rotations in (rope.max_rotations, rope.min_rotations)
        )
        if rope.truncate:
            low, high = math.floor(low), math.ceil(high)
        low, high = max(low, 0), min(high, dim - 1)
        unscaled_fraction = 1 - ((pair_indices - low) / (high - low or 0.001)).clamp(0, 1)
    else:  # dynamic scaling starts only past the model's context, and longer sequences are refused
        return base
    return torch.lerp(base / rope.factor, base, unscaled_fraction)


class RotaryEmbedding:
    """Computes `RotaryAngles`. It is not a module, so casting the model does not round it."""

    def __init__(self, rope: RopeConfig, dim: int) -> None:
        self.frequencies = compute_frequencies(rope, dim)
        self.attention_factor = rope.attention_factor

    def __call__(self, positions: Tensor) -> RotaryAngles:
        self.frequencies = self.frequencies.to(positions.device)
        angles = positions.float()[:, None, None, None] * self.frequencies
        sin = angles.sin() * self.attention_factor
        return RotaryAngles(angles.cos() * self.attention_factor, torch.cat([-sin, sin], 2))


def apply_rotary(x: Tensor, angles: RotaryAngles, is_interleaved: bool = False) -> Tensor:
    """Rotate `x` [T, heads, dim]. Element i pairs with i + dim / 2, or i + 1 if interleaved."""
    halves = x.unflatten(2, (-1, 2)).mT if is_interleaved else x.unflatten(2, (2, -1))
    return (halves * angles.cos + halves.flip(2) * angles.sin).flatten(2).to(x.dtype)
