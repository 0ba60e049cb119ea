"""`drillyard play`: the command, a person as the policy, and the transcript."""
