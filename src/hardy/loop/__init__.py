"""A run from start to end: build, resume, train, validate, save and shut down."""
