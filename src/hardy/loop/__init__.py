"""A run from start to end: restore, step, validate, save, stop."""
