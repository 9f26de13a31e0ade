"""Running models: the workers, the passes, the reference and the clock."""
