"""What the workloads that compute on whole tables share."""
