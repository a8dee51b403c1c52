"""Render runs as HTML pages."""
