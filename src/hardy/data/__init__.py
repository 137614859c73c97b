"""The order of samples, and loading them with retries in supervised workers."""
