"""The tags between which a reasoning model thinks."""

THINK = "<think>"
END_THINK = "</think>"
