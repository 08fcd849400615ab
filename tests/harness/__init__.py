"""Drives megatron.core for the tests and the benchmarks. It imports nothing from megatron_npu."""
