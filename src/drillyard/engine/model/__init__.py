"""Loading a model, and running it on a token tree."""
