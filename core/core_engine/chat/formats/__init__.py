"""How each family of models writes its reasoning and its calls."""
