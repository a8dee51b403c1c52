"""Runs in the measured process."""
