"""Integration with the Slurm and Kubernetes job schedulers."""
