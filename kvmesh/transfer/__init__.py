"""Moving KV between the ranks of two replicas."""
