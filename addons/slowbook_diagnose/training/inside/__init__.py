"""Full runs, dry runs and first steps of a job, and what they record. See docs/training.md."""
