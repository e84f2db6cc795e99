"""From a conversation to the tokens that a model reads. It knows no HTTP."""
