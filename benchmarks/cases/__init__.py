"""The jobs that the benchmarks measure."""
