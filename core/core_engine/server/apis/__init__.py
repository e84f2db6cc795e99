"""One dialect for each API. A dialect only translates: requests into `chat`'s terms, and replies out of them."""
