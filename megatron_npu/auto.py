"""Importing this adapts Megatron, for hosts that can only name a module to import."""

from megatron_npu import exec_adaptation

adaptation = exec_adaptation()
