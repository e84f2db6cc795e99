"""Writing quantized checkpoints. The method's library runs in a process of its own, in any environment."""
