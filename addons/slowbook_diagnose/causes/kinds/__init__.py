"""One file for each cause: its evidence and its words. A new file is found without being listed."""
