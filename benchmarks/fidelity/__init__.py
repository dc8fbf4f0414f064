"""How much of an adapter's effect on a model's output survives a merge."""
