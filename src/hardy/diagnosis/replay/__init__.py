"""`hardy replay`: one batch again, and the samples that break it."""
