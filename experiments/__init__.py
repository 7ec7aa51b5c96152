"""The paper's experiments, benchmarks and examples."""
