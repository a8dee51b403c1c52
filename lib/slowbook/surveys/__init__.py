"""A survey: a short run of four bundled notebooks on one machine, saved in one small file."""
