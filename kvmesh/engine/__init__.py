"""The step loop on rank 0, and what runs a step on each rank."""
