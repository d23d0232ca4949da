"""The supported model architectures: configs, presets and weight names."""
