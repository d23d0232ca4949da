"""Run directories, checkpoints, and Hugging Face import and export."""
