"""A candidate behind a URL."""
