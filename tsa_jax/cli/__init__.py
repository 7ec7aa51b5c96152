"""The command line. Flags are read here and nowhere else."""
