"""core-engine."""
