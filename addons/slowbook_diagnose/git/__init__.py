"""Runs a job as it is in a commit."""
