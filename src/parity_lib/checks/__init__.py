"""From evidence to a verdict. Everything here is a pure function of the evidence."""
