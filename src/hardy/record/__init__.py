"""What a run writes about itself, and the readers of it. Nothing here imports torch."""
