"""For reviewers: recompute a report from its evidence, and set two side by side. No engine is needed."""
