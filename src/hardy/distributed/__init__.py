"""What keeps the ranks together: the control channel, process groups, signals and the watchdog."""
