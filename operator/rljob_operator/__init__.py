"""The operator: observe the cluster, decide without I/O, and act."""
