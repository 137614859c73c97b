"""Job scripts for SLURM and Grid Engine."""
