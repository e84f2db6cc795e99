"""The plugins that ship inside core-engine. They pass the same checks as any other."""
