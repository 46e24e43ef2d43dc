"""Taking and thinning checkpoints, as the lease holder."""
