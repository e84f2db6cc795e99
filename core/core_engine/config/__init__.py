"""Engine arguments, sampling parameters and the description of a model."""
