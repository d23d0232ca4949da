"""Training a `transformers` model whose architecture has no native implementation."""
