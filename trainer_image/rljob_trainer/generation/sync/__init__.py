"""The ways in which new weights reach vLLM. `base.py` has the protocol that they share."""
