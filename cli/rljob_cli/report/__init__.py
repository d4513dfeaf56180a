"""Implements `rljob report`, which shows runs on one HTML page."""
