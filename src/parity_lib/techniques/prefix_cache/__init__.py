"""State that is reused between requests."""
