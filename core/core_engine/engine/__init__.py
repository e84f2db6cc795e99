"""Requests, scheduling, the block pool and text output. No tensors."""
