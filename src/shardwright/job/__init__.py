"""Validation and preparation of a job, and the resolution of its settings, without torch."""
