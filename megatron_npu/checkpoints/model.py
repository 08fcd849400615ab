"""Open a torch_dist checkpoint as a whole model, also if it holds only an adapter."""

import copy
import shutil
import tempfile
import weakref
from pathlib import Path
from typing import Any

from megatron_npu.checkpoints.formats import origin
from megatron_npu.checkpoints.formats.adapter import read_adapter
from megatron_npu.checkpoints.formats.detection import format_of
from megatron_npu.checkpoints.formats.stored import EMBEDDING, StoredWeights
from megatron_npu.checkpoints.formats.torch_dist import Reader, tracked
from megatron_npu.checkpoints.huggingface.reader import open_weights
from megatron_npu.checkpoints.repacking import repack_adapter
from megatron_npu.data import provenance
from megatron_npu.data.tokenizer import TokenizerChoice
from megatron_npu.errors import CheckpointError
from megatron_npu.settings import architecture


class StoredModel:
    """A saved GPT: its architecture, its weights and where it came from.

    `own` reads the checkpoint that was named, and `base` the one with the model's weights. They are
    the same unless the former is a LoRA adapter.
    """

    def __init__(self, path: Path) -> None:
        self.adapter = read_adapter(path)
        self.own = self.base = self._open(path)
        if self.adapter:
            self.base = open_weights(Path(self.adapter.base))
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
        self.is_trained = "train_iters" in args  # and not only converted
        self.data = provenance.read_argument(args)
        self._tokenizer_flags = origin.tokenizer_of(path, args)
        self.dtype = self.base.dtype(EMBEDDING)

    def load_tokenizer(self, choice: TokenizerChoice) -> Any:
        """Load the tokenizer that the user names, or else the model's own as its data knew it."""
        flags = copy.copy(self._tokenizer_flags)
        if flags is not None:
            given = getattr(flags, "tokenizer_kwargs", [])
            flags.tokenizer_kwargs = [*self.data.tokenizer_kwargs, *given]
        tokenizer = choice.load(flags)
        if tokenizer is not None and not choice.name_or_path:
            self.data.apply_to(tokenizer)
        return tokenizer

    def eos_token_ids(self, tokenizer: Any) -> list[int]:
        """The tokens that end a text: the published model's, and those that it learned here."""
        published = (self.origin.get("generation") or {}).get("eos_token_id")
        ids = published if isinstance(published, list) else [published]
        if tokenizer is not None and (self.is_trained or published is None):
            ids = [*ids, tokenizer.eos_token_id]
        return [n for n in dict.fromkeys([*ids, *self.data.stop_token_ids]) if n is not None]

    def _open(self, path: Path) -> StoredWeights:
        """An adapter in the torch format is small, and is joined in a temporary folder."""
        if not (self.adapter and format_of(tracked(path)) == "torch"):
            return open_weights(path)
        joined = Path(tempfile.mkdtemp(prefix="adapter"))
        weakref.finalize(self, shutil.rmtree, joined, ignore_errors=True)
        repack_adapter(tracked(path), joined)
        return Reader(joined)
