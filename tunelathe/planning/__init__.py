"""What can be known before any step runs: problems, estimates, and why each step would run."""
