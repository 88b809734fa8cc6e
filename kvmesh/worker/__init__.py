"""One replica: its ranks, the stream between them, and its gRPC server."""
