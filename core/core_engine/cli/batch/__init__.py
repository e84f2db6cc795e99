"""Runs a file of requests, for `generate --input`."""
