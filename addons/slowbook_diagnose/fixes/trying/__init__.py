"""Measures the proposed fixes: screens them, checks their training, and confirms their gain."""
