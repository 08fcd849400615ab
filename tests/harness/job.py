"""A training run, described in plain values so that it can be sent to any process."""

import dataclasses
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Job:
    style: str = "llama"  # or "gpt2"
    impl: str = "transformer_engine"  # or "local"
    dtype: str = "float32"
    steps: int = 3
    first_step: int = 0
    # Large enough for every fused kernel, and with weights large enough for errors to show.
    layers: int = 2
    hidden: int = 64
    ffn: int = 128
    heads: int = 4
    groups: int = 2
    vocabulary: int = 256
    length: int = 32
    micro_batch: int = 2
    global_batch: int = 8
    init_std: float = 0.1
    lr: float = 1e-3
    dropout: float = 0.0
    tp: int = 1
    pp: int = 1
    cp: int = 1
    vpp: int | None = None
    distributed_optimizer: bool = False
    fsdp: bool = False
    frozen: str | None = None  # parameters whose name holds this are not trained
    positions: str | None = None  # a position_embedding_type other than the style's
    # Each sample is made of documents of these lengths, which a mask or packing keeps apart.
    documents: tuple[int, ...] = ()
    packed: bool = False
    # Fields of the config that define the model, such as its experts, which the oracle shares.
    moe: dict = field(default_factory=dict)
    # Further fields of Megatron's three configs.
    config: dict = field(default_factory=dict)
    ddp: dict = field(default_factory=dict)
    optimizer: dict = field(default_factory=dict)
    # torch_dist checkpoints of the weights, before the first step and after the last.
    load: str | None = None
    save: str | None = None

    def tokens(self, step):
        """A step's global batch. It is skewed, so that there is something to learn."""
        import torch

        generator = torch.Generator().manual_seed(step)
        uniform = torch.rand(self.global_batch, self.length + 1, generator=generator)
        return (uniform**3 * self.config.get("valid_vocab_size", self.vocabulary)).long()

    def but(self, **changes):
        return dataclasses.replace(self, **changes)
