"""Runs a script, a module or a notebook in the measured process, and tells where its steps end."""
