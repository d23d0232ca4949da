"""The public Python functions, which the commands also call."""
