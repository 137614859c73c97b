"""`hardy doctor`: checks of what a long job depends on."""
