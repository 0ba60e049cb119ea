"""The audit of an environment: scripted probes, and what their episodes show."""
