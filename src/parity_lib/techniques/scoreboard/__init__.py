"""How often the verdicts are right, on planted faults and honest differences."""
