"""What only a user's own script needs: its launcher, its ranks, its commits and its input."""
