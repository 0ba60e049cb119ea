"""C kernels for the CPU, and the buffers that they work in."""
