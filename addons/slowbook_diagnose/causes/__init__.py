"""Finds the causes of slowness in a job's recording."""
