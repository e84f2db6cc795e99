"""Reads what a model writes, as it arrives. How it is cut into pieces never matters."""
