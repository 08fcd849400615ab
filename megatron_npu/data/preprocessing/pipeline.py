"""Read in this process, tokenize in workers, and write in order, with little in between."""

import argparse
import collections
import multiprocessing
import os
import signal
import threading
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any

from tqdm import tqdm

from megatron_npu.backends import hide_torch_npu
from megatron_npu.data.preprocessing import records
from megatron_npu.data.preprocessing.encoders import ChatEncoder, TextEncoder
from megatron_npu.data.preprocessing.indexed import Documents, IndexedWriter
from megatron_npu.data.tokenizer import load_tokenizer
from megatron_npu.errors import DataError, OptionError

_BATCH_CHARACTERS = 2**17
Batch = list[tuple[str, Any]]
_encoder: Any = None  # the workers inherit it


def preprocess(args: argparse.Namespace) -> str:
    """Return what to tell the user."""
    global _encoder
    for path in args.input:
        records.reader_of(path)
    hide_torch_npu()  # so that this also runs where CANN is not set up
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # to remove the partial files
    _encoder = _choose_encoder(args)
    outputs = _encoder.outputs(args.output_prefix)
    try:
        Path(next(iter(outputs))).parent.mkdir(parents=True, exist_ok=True)
        with ExitStack() as files:
            writers = [IndexedWriter(prefix, dtype, files) for prefix, dtype in outputs.items()]
            results = files.enter_context(closing(_encoded(_batches(args.input), args.workers)))
            for result in results:
                for writer, documents in zip(writers, result, strict=True):
                    writer.add(documents)
            for prefix, writer in zip(outputs, writers, strict=True):
                if not writer.tokens:
                    raise DataError(f"The input has no text for {prefix}, so nothing was written.")
                writer.finish()
    except OSError as error:
        raise DataError(f"Nothing was written to {args.output_prefix}: {error}") from None
    if args.is_instruction_dataset:
        outputs = [f"{args.output_prefix} --is-instruction-dataset"]
    return "\n".join(
        f"{writer.documents} documents, {writer.tokens} tokens. Train with --data-path {flags}"
        for flags, writer in zip(outputs, writers, strict=False)
    )


def _choose_encoder(args: argparse.Namespace) -> TextEncoder | ChatEncoder:
    misplaced = "json_keys" if args.is_instruction_dataset else "chat_template"
    if getattr(args, misplaced):
        raise OptionError(
            f"--{misplaced.replace('_', '-')} does not apply "
            f"{'with' if args.is_instruction_dataset else 'without'} --is-instruction-dataset."
        )
    tokenizer = load_tokenizer(args)
    eod = tokenizer.eos_token_id if args.append_eod else None
    if args.append_eod and eod is None:
        raise OptionError(
            "--append-eod needs an EOS. Name one: --tokenizer-kwargs eos_token TOKEN."
        )
    if not args.is_instruction_dataset:
        return TextEncoder(tokenizer, eod, [*dict.fromkeys(args.json_keys or ["text"])])
    if args.chat_template:
        try:
            tokenizer.chat_template = args.chat_template.read_text(encoding="utf-8-sig")
        except (OSError, ValueError) as error:
            raise OptionError(f"Cannot read --chat-template as UTF-8 text: {error}") from None
    if not tokenizer.chat_template:
        raise OptionError("This tokenizer has no chat template. Give one with --chat-template.")
    if not tokenizer.is_fast:
        raise OptionError("Finding the answers needs a fast tokenizer, which gives offsets.")
    return ChatEncoder(tokenizer, eod)


@contextmanager
def _blaming(place: str) -> Iterator[None]:
    try:
        yield
    except DataError as error:
        raise DataError(f"{place}: {error}.") from None


def _batches(paths: list[Path]) -> Iterator[Batch]:
    batch: Batch = []
    size, total = 0, sum(path.stat().st_size for path in paths)
    with tqdm(total=total, unit="B", unit_scale=True, disable=None) as progress:
        for path in paths:
            with path.open("rb") as file:
                before = progress.n
                for place, record, characters in records.read(file, path, _encoder.keys):
                    with _blaming(place):
                        if not isinstance(record, dict):
                            raise DataError('a record must be an object, like {"text": "..."}')
                        batch.append((place, _encoder.select(record)))
                    if (size := size + characters + 1) >= _BATCH_CHARACTERS:
                        yield batch
                        batch, size = [], 0
                        progress.update(before + file.tell() - progress.n)
                progress.update(before + path.stat().st_size - progress.n)
    yield batch


def _encode(batch: Batch) -> list[Documents]:
    encoded = []
    for place, selected in batch:
        with _blaming(place):
            encoded.append(_encoder.encode(selected))
    dtypes = _encoder.outputs("").values()
    return [Documents.of([each[i] for each in encoded], dtype) for i, dtype in enumerate(dtypes)]


def _follow_parent() -> None:
    """If it is killed, its workers would otherwise wait for ever."""

    def exit_after(parent: Any) -> None:
        parent.join()
        os._exit(1)

    threading.Thread(None, exit_after, args=[multiprocessing.parent_process()], daemon=True).start()


def _encoded(batches: Iterable[Batch], workers: int) -> Any:
    if workers == 1:
        yield from map(_encode, batches)
        return
    # Not `map`, which would read the whole corpus ahead.
    pending: collections.deque[Future[list[Documents]]] = collections.deque()
    with ProcessPoolExecutor(workers, multiprocessing.get_context("fork"), _follow_parent) as pool:
        for batch in batches:
            pending.append(pool.submit(_encode, batch))
            if len(pending) > 2 * workers:
                yield pending.popleft().result()
        yield from (future.result() for future in pending)
