"""Generate text from a checkpoint. Import this after `exec_adaptation()`."""

from megatron_npu.generation.generator import Generator
from megatron_npu.generation.search import generate, stream

__all__ = ["Generator", "generate", "stream"]
