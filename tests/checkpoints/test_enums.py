"""Checkpoints hold enums, which Python 3.11.2, Debian 12's, pickles by name through `getattr`."""

import enum
import io
import pickle
import signal
import sys

import pytest
import torch
from torch.distributed.checkpoint.metadata import TensorProperties

from megatron_npu.checkpoints.formats import inert_pickle, torch_dist
from megatron_npu.core.dist_checkpointing.serialization import pickle_enums_by_value
from megatron_npu.patching import Patcher
from tests.support import ADAPTATION

pytestmark = pytest.mark.host


@pytest.fixture
def by_name(monkeypatch):
    def reduce(member, protocol):
        return getattr, (type(member), member.name)

    for kind in (enum.Enum, signal.Signals):
        monkeypatch.setattr(kind, "__reduce_ex__", reduce)


def test_we_pickle_them_by_value_there(by_name, monkeypatch):
    saved, patcher = (
        (TensorProperties(), signal.SIGTERM),
        Patcher(ADAPTATION.megatron_version, None, {}),
    )
    assert b"getattr" in pickle.dumps(saved)
    with monkeypatch.context() as early:
        early.setattr(sys, "version_info", (3, 11, 2))
        pickle_enums_by_value(patcher)
    pickled = pickle.dumps(saved)
    patcher.undo()
    assert b"getattr" not in pickled
    assert pickle.loads(pickled) == saved


def test_a_conversion_pickles_them_by_value_without_the_overlay(by_name, tmp_path):
    writer = torch_dist.Writer(tmp_path)
    writer.write("weight", torch.ones(2), (), ())
    writer.finish({})
    pickled = (tmp_path / "release/.metadata").read_bytes()
    assert b"getattr" not in pickled
    assert pickle.loads(pickled).state_dict_metadata["weight"].properties == TensorProperties()


@pytest.mark.parametrize("protocol", [2, 4])
def test_we_read_what_was_pickled_by_name(by_name, protocol):
    pickled = pickle.dumps(TensorProperties(), protocol)
    assert b"getattr" in pickled
    assert inert_pickle.load(io.BytesIO(pickled)) == TensorProperties()


class Attribute:
    def __reduce__(self):
        return getattr, (TensorProperties, "__init__")


def test_getattr_reaches_nothing_else():
    loaded = inert_pickle.load(io.BytesIO(pickle.dumps(Attribute())))
    assert isinstance(loaded, inert_pickle.Inert)
