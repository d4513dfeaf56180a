"""The trainer. Importing this package imports no torch."""
