"""Measurements. docs/performance.md says how to run each, and what it gave."""
