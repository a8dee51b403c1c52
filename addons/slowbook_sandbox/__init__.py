"""Keeps a job from changing files or services: from `inside/` its process, and by a `warden/`."""
