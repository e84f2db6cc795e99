"""Which blocks of the workers' caches hold which tokens. No tensors."""
