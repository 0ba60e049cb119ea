"""vLLM as the sampler of a training run: in this process, or as a server."""
