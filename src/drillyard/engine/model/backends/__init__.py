"""The ways to run a model: plain, tree and fused. `choose.py` picks one as the model loads."""
