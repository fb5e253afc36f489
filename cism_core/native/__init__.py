"""The compiled engine: the forward pass, its kernels and the sampler, under OpenMP."""
