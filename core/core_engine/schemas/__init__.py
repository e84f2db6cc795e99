"""JSON schemas: read into one form, turned into what a grammar can enforce, and checked."""
