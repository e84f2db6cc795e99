"""From a request's tokens to its text and its end."""
