"""Llama, Mistral, Qwen2 and Qwen3 on a CPU in fp32, with less work around the matrix products than their own layers.

The tree pass through the model's own layers is the plain twin. `load_model` compares the two before using this.
"""
