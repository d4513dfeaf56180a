"""The statistics of stop.confidence: exact bounds, and a level that holds over all of a run's validations."""
