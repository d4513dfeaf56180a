"""Inference engines and their clients."""
