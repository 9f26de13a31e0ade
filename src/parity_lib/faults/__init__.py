"""Known faults and honest differences, as changes to a loaded model. Only `registry` imports without torch."""
