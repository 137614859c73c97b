"""Starting jobs: `hardy run`, SLURM and Grid Engine."""
