"""Project management in a small organisation whose conventions are only in its runbook."""
