"""Snapshots: copies of the state in the launcher's shared memory, which outlive the ranks."""
