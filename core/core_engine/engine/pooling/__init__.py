"""Embeddings, scores and classes: requests that generate nothing, and pool what the model made of their prompt."""
