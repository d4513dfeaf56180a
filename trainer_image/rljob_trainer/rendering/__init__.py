"""Messages to token ids and back, with a model's tokenizer and chat template. It imports no torch."""
