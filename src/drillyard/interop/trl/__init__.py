"""Classes, data sets and reward functions that were written for TRL, as environments."""
