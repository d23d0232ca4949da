"""Device and process services, and compatibility with PyTorch's versions."""
