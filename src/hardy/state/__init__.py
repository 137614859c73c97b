"""The training state: what belongs to it, and how it is captured, undone and restored."""
