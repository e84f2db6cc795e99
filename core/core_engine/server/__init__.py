"""The OpenAI-compatible HTTP API. `app` lists the routes, and `lifecycle` runs them."""
