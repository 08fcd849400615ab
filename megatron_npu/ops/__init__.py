"""One file per operator: its torch_npu call, its PyTorch form, and when each applies.

`registry` declares the fused operators, `dispatch` chooses a form, and `usage` records the choice.
"""
