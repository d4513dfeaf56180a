"""The ways in: what plays an episode in a worker process, for each kind of environment."""
