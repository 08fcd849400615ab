"""The unmodified torch_npu wheel on host memory.

torch_npu's devices, streams, allocator, generators, schemas and derivatives are the real ones.
Below them a small library stands in for CANN, aten operators run their CPU kernels, `npu::`
operators run reference kernels, and a stand-in for HCCL exchanges bytes between processes.
"""
