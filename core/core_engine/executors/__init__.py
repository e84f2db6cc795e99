"""Bases for executor plugins: a worker in this process, and workers in others, with their sockets."""
