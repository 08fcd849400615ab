"""What a maintainer is told of a new release, and that each config field has been reviewed."""

import dataclasses
from pathlib import Path

import pytest
from megatron.core.distributed import DistributedDataParallelConfig
from megatron.core.optimizer import OptimizerConfig
from megatron.core.transformer import MLATransformerConfig

from megatron_npu.settings.options import OPTIONS
from scripts.release_changes import Source, changed_fields, changed_targets
from tests.support import write_files

pytestmark = pytest.mark.host

REVIEWED = Path(__file__).with_name("reviewed_fields.txt")
OLD = """
    class TransformerConfig:
        kept: int = 1
        dropped: int = 2
        moved: bool = False

    class Layer:
        def forward(self, x):
            "A docstring."
            return x
        def reset(self): return 1

    def add(a, b): return a + b
    def gone(): ...
"""
NEW = """
    class TransformerConfig:
        kept: int = 1
        moved: bool = True
        fresh: str = "x"

    class Layer:
        def forward(self, x):
            "Another docstring."
            return x
        def reset(self): return 2

    def add(b, a): return a + b
"""


@pytest.fixture
def sources(tmp_path):
    """The newer release has also moved the module."""
    old = write_files(tmp_path / "old", {"megatron/core/toy.py": OLD})
    new = write_files(tmp_path / "new", {"megatron/core/ops/toy.py": NEW})
    return Source(old), Source(new)


def test_new_fields_lost_fields_and_changed_defaults_are_listed(sources):
    assert [line.split(maxsplit=1) for line in changed_fields(*sources)] == [
        ["gone", "TransformerConfig.dropped"],
        ["new", "TransformerConfig.fresh = 'x'"],
        ["default", "TransformerConfig.moved = True, was False"],
    ]


def test_changed_code_is_listed_with_our_line_and_changed_docstrings_are_not(sources):
    names = ("Layer.forward", "Layer.reset", "Layer", "add", "gone")
    patches = [(f"megatron.core.toy.{name}", "ours.py:7") for name in names]
    assert [line.split() for line in changed_targets(*sources, patches, with_diff=False)] == [
        ["body", "megatron.core.toy.Layer.reset", "(ours.py:7)"],
        ["body", "megatron.core.toy.Layer", "(ours.py:7)"],
        ["params", "megatron.core.toy.add", "(ours.py:7)"],
        ["gone", "megatron.core.toy.gone", "(ours.py:7)"],
    ]


@pytest.mark.smoke
def test_every_config_field_has_been_reviewed():
    configs = (MLATransformerConfig, OptimizerConfig, DistributedDataParallelConfig)
    fields = {field.name for config in configs for field in dataclasses.fields(config)}
    lines = REVIEWED.read_text().splitlines()
    reviewed = {line for line in lines if not line.startswith("#")}
    new = sorted(fields - reviewed - OPTIONS.keys())
    assert not new, f"review them as docs/extending.md says, and add them to {REVIEWED.name}"
