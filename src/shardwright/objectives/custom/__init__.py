"""The objective of `fit` and `start`: the caller's loss function on the caller's module."""
