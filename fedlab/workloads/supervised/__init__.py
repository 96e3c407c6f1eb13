"""What both halves of the supervised workload share. Its settings are public, in fedlab.core."""
