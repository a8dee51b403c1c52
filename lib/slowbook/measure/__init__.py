"""Variants, and the launching, scheduling and statistics of their trials."""
