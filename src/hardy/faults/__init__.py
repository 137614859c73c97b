"""What an error means and what to do about it. Pure policy: no I/O."""
