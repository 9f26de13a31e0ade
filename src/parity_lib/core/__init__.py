"""What every comparison has: its parameters, its evidence and the judge. It names no technique and no engine."""
