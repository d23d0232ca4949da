"""Device-dependent kernels and their autograd functions."""
