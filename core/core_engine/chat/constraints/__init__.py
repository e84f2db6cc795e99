"""The grammars that hold a reply to its tools and to the format of its answer."""
