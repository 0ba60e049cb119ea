"""Llama, Mistral, Qwen2 and Qwen3 on a CPU in fp32, with less work around the matrix products than their own layers.

This is the inside of `backends/fused.py`. Its twin is the tree backend, with which it is compared at load.
"""
