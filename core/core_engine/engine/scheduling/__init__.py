"""Which tokens each step computes, and what becomes of its results."""
