"""What is saved, in which format, and when."""
