"""The ranks' half of each way to send weights to vLLM. `base.py` has the protocol that they share."""
