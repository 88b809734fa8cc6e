"""Traces, load generation and simulation: `kvmesh bench` and `kvmesh plan`."""
