"""Runs in the job's own process: Python 3.8, the standard library, torch and relative imports.

It watches and switches, and judges nothing.
"""
