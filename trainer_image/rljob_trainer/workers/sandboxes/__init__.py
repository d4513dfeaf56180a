"""Makes the sandboxes in which the model's code runs, and runs commands in them."""
