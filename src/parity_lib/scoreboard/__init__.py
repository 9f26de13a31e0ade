"""Run planted faults and honest differences as candidates, to see how often the verdict is right."""
