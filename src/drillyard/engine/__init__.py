"""The language model as a policy: its chat format, grammar, weights, samplers and kernels."""
