"""The model: loading it, running it over prefix trees, and updating it."""
