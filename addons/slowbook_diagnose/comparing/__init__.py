"""Compares versions of the user's job, and decides regression checks. See docs/compare.md."""
