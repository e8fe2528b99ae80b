"""Running a study's notebooks: on this machine, or through Slurm."""
