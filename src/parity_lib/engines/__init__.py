"""Real inference. Only this package imports torch or MLX, and only when an engine is loaded."""
