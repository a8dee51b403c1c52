"""Puts a diagnosis into words, rows and figures."""
