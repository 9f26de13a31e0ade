"""The steps that run engines and gather evidence: tokenize, record, measure, and time."""
