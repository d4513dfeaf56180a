"""From data rows to scored groups."""
