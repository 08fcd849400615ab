"""Whole scripts, with Megatron's default flags and no opt-out."""

from pathlib import Path

import pytest

from tests.skips import CHECKOUT, needs_checkout, needs_no_training, needs_training
from tests.training.scripts import STYLES, assert_learns, logged, pretrain, pretrain_forked

PRECISIONS = {"fp32": "", "bf16": "--bf16", "fp16": "--fp16 --initial-loss-scale 256"}
TWO_LINES = "import megatron_npu\nmegatron_npu.exec_adaptation()\n"


@needs_training
@pytest.mark.smoke
def test_our_script_trains():
    result = pretrain(f"{STYLES['llama']} --bf16")
    assert_learns(result)
    assert result.stdout.count("-- arguments --") == 1
    assert (result.stdout + result.stderr).count("megatron_npu: backend ") == 1


@pytest.mark.host
@pytest.mark.releases(before="0.17", reason="later wheels have megatron.training")
@needs_no_training
def test_our_script_says_what_it_needs():
    result = pretrain_forked("", check=False)
    assert "put a Megatron-LM checkout on PYTHONPATH" in result.stderr


@needs_checkout
@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("style", STYLES)
def test_nvidias_script_trains_unedited_and_with_two_lines_added(tmp_path, style, precision):
    script, flags = Path(CHECKOUT, "pretrain_gpt.py"), f"{STYLES[style]} {PRECISIONS[precision]}"
    launch = pretrain if (style, precision) == ("llama", "bf16") else pretrain_forked
    unedited = launch(flags, ("-m", "megatron_npu.run", script))
    assert_learns(unedited)
    (tmp_path / script.name).write_text(TWO_LINES + script.read_text())
    assert logged(launch(flags, [tmp_path / script.name])) == logged(unedited)
