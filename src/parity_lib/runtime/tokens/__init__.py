"""From cases to token ids."""
