"""Several ranks training as one: who holds which samples, tokens and weights."""
