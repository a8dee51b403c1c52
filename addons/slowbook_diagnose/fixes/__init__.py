"""Proposes fixes, writes them into the source, and measures them. See docs/fixes.md."""
