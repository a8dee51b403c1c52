"""Finding, checking and executing notebooks, and what their cells call."""
