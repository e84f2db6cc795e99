"""Guesses at the next tokens, which a step then verifies: where they come from, and how many pay."""
