"""Supervising workers: detecting failures, restarting, and hosts that leave or join."""
