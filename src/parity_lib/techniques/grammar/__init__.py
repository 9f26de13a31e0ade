"""Logits processors that hold the output to a grammar."""
