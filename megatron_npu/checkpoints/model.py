"""Open a torch_dist checkpoint as a whole model, also if it holds only an adapter."""

from pathlib import Path

from megatron_npu.checkpoints.formats import origin
from megatron_npu.checkpoints.formats.adapter import read_adapter
from megatron_npu.checkpoints.formats.torch_dist import Reader
from megatron_npu.errors import CheckpointError
from megatron_npu.settings import architecture

EMBEDDING = "embedding.word_embeddings.weight"
OUTPUT = "output_layer.weight"


class StoredModel:
    """A saved GPT: its architecture, its weights and where it came from.

    `own` reads the checkpoint that was named, and `base` the one with the model's weights. They are
    the same unless the former is a LoRA adapter.
    """

    def __init__(self, path: Path) -> None:
        self.adapter = read_adapter(path)
        self.own = self.base = Reader(path)
        if self.adapter:
            self.base = Reader(Path(self.adapter.base))
            self.adapter.check_base(self.base)
        args = self.own.args
        self.arguments = architecture.saved_in(args)
        if "num_layers" not in self.arguments or EMBEDDING not in self.base.shapes:
            raise CheckpointError(
                f"{path} does not describe a whole GPT. It needs the arguments that Megatron's "
                "training saves, and an adapter needs its adapter.json."
            )
        self.arguments.setdefault("valid_vocab_size", self.base.shapes[EMBEDDING][0])
        self.origin = origin.read_record(args) or origin.read_record(self.base.args)
        self.tokenizer_flags = origin.tokenizer_of(path, args)
        self.dtype = self.base.dtype(EMBEDDING)
