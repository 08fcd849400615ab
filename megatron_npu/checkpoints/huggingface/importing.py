"""Convert a Hugging Face model to a torch_dist checkpoint, one tensor at a time."""

from pathlib import Path

from megatron_npu.checkpoints.formats import origin
from megatron_npu.checkpoints.formats.torch_dist import Writer
from megatron_npu.checkpoints.huggingface.folders import Source
from megatron_npu.checkpoints.huggingface.links import with_progress
from megatron_npu.checkpoints.huggingface.reader import HuggingFaceReader, tokenizer_in
from megatron_npu.data.tokenizer import TokenizerChoice
from megatron_npu.log import notice


def import_model(name: str, destination: Path, tokenizer: TokenizerChoice) -> None:
    """Write the model of a Hugging Face folder, or of a name on the Hub, into an empty folder."""
    reader = HuggingFaceReader(name)
    _copy_tokenizer(reader.source, destination / origin.TOKENIZER, tokenizer)
    writer = Writer(destination)
    for link in with_progress(reader.links):
        writer.write(link.ours, reader.read_link(link), link.index, link.counts)
    writer.finish(reader.args)


def _copy_tokenizer(source: Source, folder: Path, choice: TokenizerChoice) -> None:
    tokenizer = choice._replace(name_or_path=choice.name_or_path or tokenizer_in(source)).load()
    if tokenizer is None:
        notice(f"{source.name} has no tokenizer, so the checkpoint has none.")
    else:
        tokenizer.save_pretrained(folder)
