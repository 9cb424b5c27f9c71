"""Attention over a paged KV cache: the pages are gathered, and `attention` does the rest."""
