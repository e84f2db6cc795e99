"""From what a client wrote (a JSON schema, GBNF, Lark) to a grammar for llguidance, and checks of the finished text."""
