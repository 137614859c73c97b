"""Tools that run a script of the user's under observation, and keep it away from its run folder."""
