"""Objectives: how samples become micro-batches, and the loss of a micro-batch."""
