"""Read records in this process, tokenize them in workers, and write them in order.

Only a few batches are in flight at a time, so memory does not grow with the corpus.
"""

import collections
import functools
import multiprocessing
import os
import signal
import threading
from collections.abc import Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any, NamedTuple

from tqdm import tqdm

from megatron_npu.backends import hide_torch_npu
from megatron_npu.data import provenance
from megatron_npu.data.preprocessing import encoders, records
from megatron_npu.data.preprocessing.indexed import Documents, IndexedWriter
from megatron_npu.data.preprocessing.settings import PreprocessingSettings
from megatron_npu.data.preprocessing.skipped import Skipped
from megatron_npu.data.preprocessing.summary import Summary
from megatron_npu.data.preprocessing.unread import Unread
from megatron_npu.data.tokenizer import load_tokenizer
from megatron_npu.errors import DataError
from megatron_npu.files import atomic_write
from megatron_npu.log import notice

_BATCH_CHARACTERS = 2**17
# Each record's place in its file, and what the encoder has selected from it.
Batch = list[tuple[str, Any]]
# The documents for each of the encoder's outputs, and the records that it could not encode.
Encoded = tuple[list[Documents], Skipped]
# A global, so that the forked workers inherit the tokenizer and it need not be pickled.
_encoder: Any = None


class WrittenDataset(NamedTuple):
    """A dataset that is ready to train on."""

    data_path: str  # the value for --data-path
    documents: int
    tokens: int
    summary: str


def preprocess(settings: PreprocessingSettings) -> list[WrittenDataset]:
    """Tokenize the input files into Megatron's indexed datasets. On an error, write nothing.

    Call this in a process of its own: it forks workers, hides torch_npu and handles SIGTERM.
    """
    global _encoder
    encoders.check(settings)
    hide_torch_npu()  # so that this also runs where CANN is not set up
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # to remove the partial files
    _encoder = encoders.encoder_for(settings, load_tokenizer(settings))
    outputs, is_chat = _encoder.outputs(settings.output_prefix), settings.is_instruction_dataset
    # A conversation's tokens and labels are two outputs, but one dataset.
    summaries = {path: Summary() for path in ([settings.output_prefix] if is_chat else outputs)}
    unread, skipped = Unread(), Skipped(settings.skip_bad_records)
    try:
        Path(next(iter(outputs))).parent.mkdir(parents=True, exist_ok=True)
        with ExitStack() as files:
            writers = [IndexedWriter(prefix, dtype, files) for prefix, dtype in outputs.items()]
            batches = selected(settings.inputs, _encoder, unread, skipped)
            for result, bad in files.enter_context(closing(_encoded(batches, settings))):
                skipped.update(bad)
                for writer, documents in zip(writers, result, strict=True):
                    writer.add(documents)
                for summary, tokens in zip(summaries.values(), result, strict=False):
                    summary.add(tokens, labels=result[1] if is_chat else tokens)
            if report := skipped.report():
                notice(report)
            for prefix, writer in zip(outputs, writers, strict=True):
                if not writer.tokens:
                    raise DataError(f"The input has no text for {prefix}, so nothing was written.")
                writer.finish()
            _write_provenance(settings, list(summaries), files)
    except OSError as error:
        raise DataError(f"Nothing was written to {settings.output_prefix}: {error}") from None
    except BrokenProcessPool:
        raise DataError(
            f"Nothing was written to {settings.output_prefix}: a worker was killed, perhaps for "
            "lack of memory. Run again with fewer --workers."
        ) from None
    if report := unread.report():
        notice(report)
    return [
        WrittenDataset(path, writer.documents, writer.tokens, summary.text(_encoder.tokenizer))
        for (path, summary), writer in zip(summaries.items(), writers, strict=False)
    ]


def _write_provenance(
    settings: PreprocessingSettings, data_paths: list[str], files: ExitStack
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
    for data_path in data_paths:
        file = files.enter_context(atomic_write(provenance.path_of(data_path)))
        file.write(made.to_json().encode())


def selected(
    paths: Sequence[Path], encoder: Any, unread: Unread, skipped: Skipped
) -> Iterator[Batch]:
    """Read the files in turn and yield their records in batches, under a progress bar."""
    batch: Batch = []
    size, total = 0, sum(path.stat().st_size for path in paths)
    with tqdm(total=total, unit="B", unit_scale=True, disable=None) as progress:
        for path in paths:
            with path.open("rb") as file:
                before = progress.n
                for record in records.read(file, path, encoder.keys):
                    with skipped.at(record.place):
                        batch.append((record.place, encoder.select(record.fields(), unread)))
                    unread.end_record()
                    size += record.size + 1
                    if size >= _BATCH_CHARACTERS:
                        yield batch
                        batch, size = [], 0
                        progress.update(before + file.tell() - progress.n)
                progress.update(before + path.stat().st_size - progress.n)
    yield batch


def _encode(skips: bool, batch: Batch) -> Encoded:
    """Tokenize a batch."""
    encoded, skipped = [], Skipped(skips)
    for place, record in batch:
        with skipped.at(place):
            encoded.append(_encoder.encode(record))
    dtypes = enumerate(_encoder.outputs("").values())
    return [Documents.of([each[i] for each in encoded], dtype) for i, dtype in dtypes], skipped


def _start_worker() -> None:
    """Have this worker end on SIGTERM, as its pool expects, and when its parent dies."""
    signal.signal(signal.SIGTERM, signal.SIG_DFL)

    def exit_after_parent() -> None:
        parent = multiprocessing.parent_process()
        assert parent is not None
        parent.join()
        os._exit(1)

    threading.Thread(target=exit_after_parent, daemon=True).start()


def _encoded(
    batches: Iterable[Batch], settings: PreprocessingSettings
) -> Generator[Encoded, None, None]:
    """Yield the encoded batches in their order, however many processes encode them."""
    encode, workers = functools.partial(_encode, settings.skip_bad_records), settings.workers
    if workers == 1:
        yield from map(encode, batches)
        return
    # Not `map`, which would read the whole corpus ahead.
    pending: collections.deque[Future[Encoded]] = collections.deque()
    fork = multiprocessing.get_context("fork")
    with ProcessPoolExecutor(workers, mp_context=fork, initializer=_start_worker) as pool:
        try:
            for batch in batches:
                pending.append(pool.submit(encode, batch))
                if len(pending) > 2 * workers:
                    yield pending.popleft().result()
            for future in pending:
                yield future.result()
        except BrokenProcessPool:
            # Python 3.10 would wait for ever to send the next batch into this pipe.
            vars(pool)["_call_queue"]._reader.close()
            raise
