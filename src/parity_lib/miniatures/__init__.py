"""Tiny random-weight twins of models, made from their configs alone."""
