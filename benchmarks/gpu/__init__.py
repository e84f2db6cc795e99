"""The one command for a machine with an NVIDIA card: `python -m benchmarks.gpu`."""
