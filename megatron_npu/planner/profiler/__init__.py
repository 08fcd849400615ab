"""Measure single blocks, the optimizer and the collectives, for `megatron-npu profile`.

All modules but `settings` need torch and Megatron, so import them after `exec_adaptation()`.
"""
