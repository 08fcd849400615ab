"""Train unmodified Megatron on Ascend NPUs. Importing this loads neither torch nor Megatron."""

from megatron_npu.adaptor import Adaptation, exec_adaptation
from megatron_npu.errors import MegatronNpuError

__all__ = ["Adaptation", "MegatronNpuError", "exec_adaptation"]
