class Fault(RuntimeError):
    """What a card would refuse, or get wrong in silence."""
