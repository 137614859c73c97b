"""Showing a run to people: the console, loggers and the HTML report. Nothing here imports torch."""
