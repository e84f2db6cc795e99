"""Trials of kernels."""
