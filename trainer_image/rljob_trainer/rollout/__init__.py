"""From data rows to each rank's micro-batches. It is the orchestrator's part, and imports no torch."""
