"""Each file here adds workloads with `tools.bench.workload.add`."""
