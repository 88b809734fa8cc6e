"""The parts of `make gpu-bench`. docs/gpu-bench.md gives the method."""
