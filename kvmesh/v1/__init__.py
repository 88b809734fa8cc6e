"""Stubs generated from protos/kvmesh/v1 by `make stubs`."""
