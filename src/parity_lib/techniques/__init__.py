"""One folder for each technique. Its `technique.py` has the `TECHNIQUE` that the core finds."""
