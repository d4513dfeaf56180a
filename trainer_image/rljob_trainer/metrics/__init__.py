"""Statistics, and the sinks that they are written to."""
