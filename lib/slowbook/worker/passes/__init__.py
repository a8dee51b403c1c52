"""Untimed inspections of a job: profiling, recording operator calls, and fingerprinting data."""
