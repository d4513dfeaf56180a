"""Episodes: how a prompt becomes scored trajectories. It imports no torch."""
