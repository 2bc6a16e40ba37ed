"""The tasks, runs and planted faults behind `benchmarks/diagnosis.py`."""
