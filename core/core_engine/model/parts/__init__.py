"""The calls that each kind of part adds to a forward pass. A rank takes its share of the heads, or of the width."""
