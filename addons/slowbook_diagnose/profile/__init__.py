"""From a recording to its time, lines and causes. It uses no torch, clock, process or open run."""
