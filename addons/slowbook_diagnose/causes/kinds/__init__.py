"""One file for each cause of slowness and its message. A new file is found without being listed."""
