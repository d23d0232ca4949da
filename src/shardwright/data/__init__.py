"""The data pipeline: file discovery, tokenization, token stores, packing and mixing.

No module of this package imports torch.
"""
