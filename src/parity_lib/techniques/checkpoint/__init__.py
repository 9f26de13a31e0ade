"""Exporting a checkpoint, and proving it for a runtime."""
