"""Decoders that run through transformers' own modules, with our attention and our kernels put in."""
