"""Callbacks: the work that the training loop does around each step. `base` has the contract."""
