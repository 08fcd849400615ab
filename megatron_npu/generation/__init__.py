"""Generate text from a checkpoint. Import this after `exec_adaptation()`."""

from megatron_npu.features.decoding.search import generate, stream
from megatron_npu.generation.generator import Generator

__all__ = ["Generator", "generate", "stream"]
