"""Ranks, the links between them, signals and the watchdog."""
