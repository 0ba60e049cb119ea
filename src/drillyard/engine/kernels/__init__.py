"""Kernels in C for a CPU and in Triton for a GPU, each beside its twin in torch. They know tensors, and no model."""
