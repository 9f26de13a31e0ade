"""Faults under the noise floor, and the cause of a difference."""
