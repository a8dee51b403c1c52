"""Runs in the measured process. It watches the job and intervenes in it, and judges nothing."""
