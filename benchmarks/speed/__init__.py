"""The parts of benchmarks/vs_trl.py."""
