"""The episode loop, what it asks of a policy, and the scripted policies."""
