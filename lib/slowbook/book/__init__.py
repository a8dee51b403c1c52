"""Find, check and execute notebooks, and provide the functions that their cells call."""
