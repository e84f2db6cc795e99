"""What the core and its plugins agree on. Nothing here imports torch."""
