"""The native decoder, which supports every layout."""
