"""Run a script to its own end, with its loops cut short. docs/rehearsal.md has the method."""
