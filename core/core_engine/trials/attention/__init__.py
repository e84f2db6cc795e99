"""Trials of an attention backend."""
