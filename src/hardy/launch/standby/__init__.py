"""The standby: the next attempt's ranks, which do their start-up while the job trains, and then wait."""
