"""A run's state: when to measure, and where the results go."""
