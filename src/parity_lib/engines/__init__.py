"""One file or folder for each engine. Importing it gives its `ENGINE`, and no inference library."""
