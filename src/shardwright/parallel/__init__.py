"""Ranks, collectives, and the sharding of a model over a mesh."""
