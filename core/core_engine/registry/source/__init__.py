"""Reading signatures from Python source without running it."""
