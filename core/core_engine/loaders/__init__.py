"""What loader plugins start from: a model's files, here or on the hub, and transformers' layout of them."""
