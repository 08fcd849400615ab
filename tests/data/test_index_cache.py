"""The datasets' indices: built once per node, and checked."""

import os
import pickle
from pathlib import Path
from unittest import mock

import numpy
import pytest
import torch.distributed as dist

import megatron_npu
from megatron_npu.errors import DataError
from tests.data.corpus import json_lines, preprocess, sentences
from tests.harness.samples import build_samples


@pytest.fixture
def prefixes(tmp_path):
    for seed in (0, 1):
        preprocess(tmp_path / str(seed), json_lines({"text": t} for t in sentences(30, seed)))
    return [f"{tmp_path}/{seed}/out/p_text_document" for seed in (0, 1)]


def on_two_nodes(prefixes, folder, idle):
    """Ranks 0 and 1 are one node, and 2 and 3 another. Return the samples and the files saved."""
    rank = dist.get_rank()
    megatron_npu.exec_adaptation(no_shared_storage=True)
    try:
        with (
            mock.patch.dict(os.environ, GROUP_RANK=str(rank // 2)),
            mock.patch.object(numpy, "save", wraps=numpy.save) as save,
        ):
            samples = build_samples(prefixes, f"{folder}/{rank // 2}", lambda: rank not in idle)
    finally:
        megatron_npu.exec_adaptation(no_shared_storage=False)
    return samples, save.call_count


@pytest.mark.parametrize(
    ("count", "idle", "writes"), [(1, (), [6, 0, 6, 0]), (2, (2,), [16, 0, 0, 16])], ids=str
)
def test_each_node_has_one_writer_and_stocks_samples(
    ranks, stock, prefixes, tmp_path, count, idle, writes
):
    expected = stock.call(build_samples, prefixes[:count], str(tmp_path / "stock"))
    results = ranks(4).call_all(on_two_nodes, prefixes[:count], str(tmp_path / "nodes"), idle)
    assert results == [(None if r in idle else expected, n) for r, n in enumerate(writes)]
    arrays = (Path(tmp_path, f).glob("*.npy") for f in ("stock", "nodes/0", "nodes/1"))
    theirs, *ours = ({path.name: path.read_bytes() for path in paths} for paths in arrays)
    assert ours == [theirs, theirs]


class Payload:
    def __reduce__(self):
        return pytest.fail, ("a cache was unpickled",)


def changed(change):
    def rewrite(path):
        array = numpy.load(path)
        change(array)
        numpy.save(path, array)

    return rewrite


@pytest.mark.host
@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("shuffle_index", lambda p: p.write_bytes(p.read_bytes()[:-8]), "index.npy is truncated"),
        ("document_index", lambda p: p.write_bytes(b""), "document_index.npy is truncated"),
        ("dataset_index", lambda p: p.write_bytes(pickle.dumps(Payload())), "or no array"),
        ("sample_index", changed(lambda x: x[3].fill(-5)), "negative position"),
        ("sample_index", changed(lambda x: x[9].fill(0)), "out of order"),
        ("document_index", changed(lambda x: x[5:].fill(0)), "other documents"),
        ("shuffle_index", changed(lambda x: x[5:].fill(0)), "no permutation"),
        ("dataset_index", changed(lambda x: x[5:].fill(2)), "not in the blend"),
        ("dataset_sample_index", changed(lambda x: x[5:].fill(0)), "does not match"),
    ],
)
def test_a_damaged_cache_is_named(prefixes, tmp_path, name, damage, message):
    build_samples(prefixes, str(tmp_path / "cache"))
    path = next(Path(tmp_path, "cache").glob(f"*-train-{name}.npy"))
    damage(path)
    with pytest.raises(DataError, match=message) as caught:
        build_samples(prefixes, str(tmp_path / "cache"))
    assert f"Delete {path.parent}/{path.name.split('-')[0]}-*" in str(caught.value)


@pytest.mark.host
@pytest.mark.parametrize(
    "texts",
    [sentences(30, longest=90), [*sentences(24)[::-1], *sentences(30)[24:]]],
    ids=["longer", "reordered"],
)
def test_the_cache_of_a_corpus_that_was_since_replaced_is_named(prefixes, tmp_path, texts):
    build_samples(prefixes[:1], None)
    preprocess(tmp_path / "0", json_lines({"text": t} for t in texts))
    with pytest.raises(DataError, match=r"sample_index is for .*cache/GPTDataset_indices"):
        build_samples(prefixes[:1], None)
