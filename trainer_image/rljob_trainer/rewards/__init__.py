"""Scoring completions. It imports no torch: a reward model runs in a worker process."""
