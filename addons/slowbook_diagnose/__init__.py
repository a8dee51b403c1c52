"""Everything for a user's own job, one folder for each feature."""
