"""One candidate on a miniature of each architecture."""
