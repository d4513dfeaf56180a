"""export.uri: the best model and its card, from a finished run to where it is wanted. It imports no torch."""
