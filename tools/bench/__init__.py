"""Benchmarks against the peers: `make bench`. To add workloads, add a file to `workloads/`."""
