"""Fault policy, with no I/O: classifying errors, the skip budget, and when to restart."""
