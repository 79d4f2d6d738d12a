"""The paper's study and the benchmarks."""
