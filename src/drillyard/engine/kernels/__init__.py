"""The fused path's kernels for a CPU, each in C and in torch, and those for a GPU, in Triton."""
