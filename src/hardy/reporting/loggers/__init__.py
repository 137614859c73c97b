"""Sending the run's metrics to the user's Fabric or Lightning loggers."""
