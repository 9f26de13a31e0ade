"""Speculative decoding: drafts, rewinds and stop tokens inside a block."""
