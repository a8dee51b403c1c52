"""Measures the proposed fixes: a quick A/B test, a training check and a final benchmark."""
