"""Long runs and measurements. docs/performance.md has their results."""
