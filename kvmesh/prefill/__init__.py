"""The side of a hand-off that computes KV and sends it."""
