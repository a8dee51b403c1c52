"""Records a running job, and works out its time by phase and by line."""
