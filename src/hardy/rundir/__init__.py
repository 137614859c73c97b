"""The run folder: its typed records, who owns it, and the storage below it. Nothing here imports torch."""
