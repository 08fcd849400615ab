"""Stand-ins for the packages that Megatron expects on a GPU machine.

Each either computes what the original does or raises an error. None silently does nothing.
"""
