"""Checks of a layout and of the hardware: `verify`, `probe` and the dry run."""
