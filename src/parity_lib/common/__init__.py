"""Plumbing that knows nothing of models: errors, files, processes, fingerprints and wording."""
