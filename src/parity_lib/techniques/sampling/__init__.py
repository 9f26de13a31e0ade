"""Is sampled output drawn from the right distribution?"""
