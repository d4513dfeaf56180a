"""What differs between training a policy and training a reward model."""
