"""Plain arrays and records: all that a verdict, a figure or a sentence of a report is computed from."""
