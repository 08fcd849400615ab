"""Read records in this process, tokenize them in workers, and write them in order.

Only a few batches are in flight at a time, so memory does not grow with the corpus.
"""

import collections
import multiprocessing
import os
import signal
import threading
from collections.abc import Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from tqdm import tqdm

from megatron_npu.backends import hide_torch_npu
from megatron_npu.data import provenance
from megatron_npu.data.preprocessing import records
from megatron_npu.data.preprocessing.encoders import ChatEncoder, TextEncoder
from megatron_npu.data.preprocessing.indexed import Documents, IndexedWriter
from megatron_npu.data.preprocessing.settings import PreprocessingSettings
from megatron_npu.data.preprocessing.unread import Unread
from megatron_npu.data.tokenizer import load_tokenizer
from megatron_npu.errors import DataError, OptionError
from megatron_npu.files import atomic_write
from megatron_npu.log import notice

_BATCH_CHARACTERS = 2**17
# Each record's place in its file, and what the encoder has selected from it.
Batch = list[tuple[str, Any]]
# A global, so that the forked workers inherit the tokenizer and it need not be pickled.
_encoder: Any = None


class WrittenDataset(NamedTuple):
    """A dataset that is ready to train on."""

    data_path: str  # the value for --data-path
    documents: int
    tokens: int


def preprocess(settings: PreprocessingSettings) -> list[WrittenDataset]:
    """Tokenize the input files into Megatron's indexed datasets. On an error, write nothing.

    Call this in a process of its own: it forks workers, hides torch_npu and handles SIGTERM.
    """
    global _encoder
    for path in settings.inputs:
        records.reader_of(path)  # refuses a bad file before the tokenizer takes time to load
    hide_torch_npu()  # so that this also runs where CANN is not set up
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # to remove the partial files
    _encoder = _choose_encoder(settings)
    outputs, unread = _encoder.outputs(settings.output_prefix), Unread()
    try:
        Path(next(iter(outputs))).parent.mkdir(parents=True, exist_ok=True)
        with ExitStack() as files:
            writers = [IndexedWriter(prefix, dtype, files) for prefix, dtype in outputs.items()]
            encoded = _encoded(_batches(settings.inputs, unread), settings.workers)
            results = files.enter_context(closing(encoded))
            for result in results:
                for writer, documents in zip(writers, result, strict=True):
                    writer.add(documents)
            for prefix, writer in zip(outputs, writers, strict=True):
                if not writer.tokens:
                    raise DataError(f"The input has no text for {prefix}, so nothing was written.")
                writer.finish()
            _write_provenance(settings, list(outputs), files)
    except OSError as error:
        raise DataError(f"Nothing was written to {settings.output_prefix}: {error}") from None
    except BrokenProcessPool:
        raise DataError(
            f"Nothing was written to {settings.output_prefix}: a worker was killed, perhaps for "
            "lack of memory. Run again with fewer --workers."
        ) from None
    if report := unread.report():
        notice(report)
    if settings.is_instruction_dataset:  # its tokens and labels are two outputs, but one dataset
        return [WrittenDataset(settings.output_prefix, writers[0].documents, writers[0].tokens)]
    return [
        WrittenDataset(prefix, writer.documents, writer.tokens)
        for prefix, writer in zip(outputs, writers, strict=True)
    ]


def _write_provenance(
    settings: PreprocessingSettings, outputs: list[str], files: ExitStack
) -> None:
    """Write beside each dataset what an export of a model that was trained on it needs to know."""
    tokenizer, is_chat = _encoder.tokenizer, settings.is_instruction_dataset
    made = provenance.Provenance(
        provenance.vocabulary_hash(tokenizer),
        tokenizer.get_added_vocab(),
        list(settings.tokenizer_kwargs or ()),
        tokenizer.chat_template if is_chat else None,
        _encoder.stop_tokens(),
    )
    if is_chat and not made.stop_token_ids:
        notice(
            "The chat template ends an answer in no special token, so the model will not learn to "
            "stop. Pass --append-eod, or make its end mark a token with --tokenizer-kwargs "
            "eos_token MARK."
        )
    for data_path in [settings.output_prefix] if is_chat else outputs:
        file = files.enter_context(atomic_write(provenance.path_of(data_path)))
        file.write(made.to_json().encode())


def _choose_encoder(settings: PreprocessingSettings) -> TextEncoder | ChatEncoder:
    if settings.is_instruction_dataset and settings.json_keys:
        raise OptionError("--json-keys does not apply with --is-instruction-dataset.")
    if settings.chat_template and not settings.is_instruction_dataset:
        raise OptionError("--chat-template does not apply without --is-instruction-dataset.")
    tokenizer = load_tokenizer(settings)
    eod = tokenizer.eos_token_id if settings.append_eod else None
    if settings.append_eod and eod is None:
        raise OptionError(
            "--append-eod needs an EOS. Name one: --tokenizer-kwargs eos_token TOKEN."
        )
    if not settings.is_instruction_dataset:
        unique_keys = list(dict.fromkeys(settings.json_keys or ["text"]))
        return TextEncoder(tokenizer, eod, unique_keys)
    if settings.chat_template:
        try:
            tokenizer.chat_template = settings.chat_template.read_text(encoding="utf-8-sig")
        except (OSError, ValueError) as error:
            raise OptionError(f"Cannot read --chat-template as UTF-8 text: {error}") from None
    if not tokenizer.chat_template:
        raise OptionError("This tokenizer has no chat template. Give one with --chat-template.")
    if not tokenizer.is_fast:
        raise OptionError("Finding the answers needs a fast tokenizer, which gives offsets.")
    return ChatEncoder(tokenizer, eod)


@contextmanager
def _blaming(place: str) -> Iterator[None]:
    """Put a record's place in front of the message of a DataError that is raised inside."""
    try:
        yield
    except DataError as error:
        raise DataError(f"{place}: {error}.") from None


def _batches(paths: Sequence[Path], unread: Unread) -> Iterator[Batch]:
    """Read the files in turn and yield their records in batches, under a progress bar."""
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
                        batch.append((place, _encoder.select(record, unread)))
                    unread.end_record()
                    size += characters + 1
                    if size >= _BATCH_CHARACTERS:
                        yield batch
                        batch, size = [], 0
                        progress.update(before + file.tell() - progress.n)
                progress.update(before + path.stat().st_size - progress.n)
    yield batch


def _encode(batch: Batch) -> list[Documents]:
    """Tokenize a batch, and return its documents for each of the encoder's outputs."""
    encoded = []
    for place, selected in batch:
        with _blaming(place):
            encoded.append(_encoder.encode(selected))
    dtypes = _encoder.outputs("").values()
    return [Documents.of([each[i] for each in encoded], dtype) for i, dtype in enumerate(dtypes)]


def _start_worker() -> None:
    """Have this worker end on SIGTERM, as its pool expects, and when its parent dies."""
    signal.signal(signal.SIGTERM, signal.SIG_DFL)

    def exit_after_parent() -> None:
        parent = multiprocessing.parent_process()
        assert parent is not None
        parent.join()
        os._exit(1)

    threading.Thread(target=exit_after_parent, daemon=True).start()


def _encoded(batches: Iterable[Batch], workers: int) -> Generator[list[Documents], None, None]:
    """Yield the encoded batches in their order, however many processes encode them."""
    if workers == 1:
        yield from map(_encode, batches)
        return
    # Not `map`, which would read the whole corpus ahead.
    pending: collections.deque[Future[list[Documents]]] = collections.deque()
    fork = multiprocessing.get_context("fork")
    with ProcessPoolExecutor(workers, mp_context=fork, initializer=_start_worker) as pool:
        try:
            for batch in batches:
                pending.append(pool.submit(_encode, batch))
                if len(pending) > 2 * workers:
                    yield pending.popleft().result()
            for future in pending:
                yield future.result()
        except BrokenProcessPool:
            # Python 3.10 would wait for ever to send the next batch into this pipe.
            vars(pool)["_call_queue"]._reader.close()
            raise
