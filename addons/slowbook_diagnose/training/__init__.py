"""Checks that two versions of a job train the same. See docs/training.md."""
