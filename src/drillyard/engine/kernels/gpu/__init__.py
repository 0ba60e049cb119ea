"""Triton kernels. They are imported only where Triton is, and each is checked against its twin as a model loads."""
