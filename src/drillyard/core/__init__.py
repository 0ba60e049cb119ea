"""What every layer shares: the records of an episode, errors, seeds, settings and statistics."""
