"""Seeded permutations that are identical on every machine and NumPy version.

A checkpoint stores only a sample position, so these functions are part of the checkpoint format.
"""

import numpy as np
import xxhash

_FEISTEL_ROUNDS = 6


def derive_seed(*parts: object) -> int:
    """Return a 64-bit seed from `parts`: a base seed, and labels that distinguish its uses."""
    return xxhash.xxh3_64_intdigest("/".join(map(str, parts)).encode())


def hash_integers(values: np.ndarray, seed: int) -> np.ndarray:
    """Return the SplitMix64 hash of each of `values`, as uint64."""
    state = values.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15) + np.uint64(seed)
    state = (state ^ (state >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    state = (state ^ (state >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return state ^ (state >> np.uint64(31))


def compute_permutation(count: int, seed: int) -> np.ndarray:
    """Return a permutation of `range(count)`: the integers sorted by their hashes."""
    return hash_integers(np.arange(count), seed).argsort()


def permute_index(index: int, count: int, seed: int) -> int:
    """Return entry `index` of a permutation of `range(count)`, in constant time and memory.

    A Feistel network permutes the integers below the next power of four. A result that is out of
    range is permuted again (cycle walking).
    """
    half_bits = max(2, ((count - 1).bit_length() + 1) // 2)
    mask = (1 << half_bits) - 1
    while True:
        left, right = index >> half_bits, index & mask
        for round_index in range(_FEISTEL_ROUNDS):
            round_input = (right << 3 | round_index).to_bytes(8, "little")
            left, right = right, left ^ (xxhash.xxh3_64_intdigest(round_input, seed) & mask)
        index = left << half_bits | right
        if index < count:
            return index
