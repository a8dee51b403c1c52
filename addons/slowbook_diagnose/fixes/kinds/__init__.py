"""One file for each fix: when it applies, what it risks, and its edit. Its switch is in inside/.

A file that has `propose(measured, causes)` is found without being listed.
"""
