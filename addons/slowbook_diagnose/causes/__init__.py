"""Names the causes of a recorded job's time."""
