"""From what a caller gives as an image to its rows in a prompt."""
