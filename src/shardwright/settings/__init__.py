"""The typed settings schema and its validation rules. This package does not import torch."""
