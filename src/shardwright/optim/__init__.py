"""Optimizers and rate schedules."""
