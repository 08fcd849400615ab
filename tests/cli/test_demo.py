import json
import math

import pytest

from tests.support import ADAPTATION, command_line, forked


def results(run):
    return json.loads(run.stdout.splitlines()[-1])


@pytest.mark.host
@pytest.mark.newest
@pytest.mark.exhaustive
def test_the_demo_beats_a_bigram():
    result = results(command_line("demo", "--json"))
    assert result["first_loss"] == pytest.approx(math.log(256), abs=0.2)
    assert result["held_out_loss"] < 2.3
    assert result["tokens_per_second"] > 0


@pytest.mark.each_backend
def test_the_demo_learns_a_users_text_and_says_where_it_ran(tmp_path):
    (tmp_path / "text.txt").write_text("Größe ist nicht alles.\r\n" * 200, encoding="utf-8-sig")
    words = "--steps", "15", "--text", tmp_path / "text.txt"
    result = results(forked("-m", "megatron_npu", "demo", "--json", *words))
    assert (result["backend"], result["emulated"]) == (ADAPTATION.backend, ADAPTATION.emulated)
    assert (result["tokens_per_second"] is None) == ADAPTATION.emulated
    assert result["held_out_loss"] < result["first_loss"] - 2


@pytest.mark.host
@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["--steps", "0"], "at least 1"),
        (["--text", "missing"], "Cannot read"),
        (["--text", "short"], "too small"),
    ],
)
def test_bad_input_is_refused_early(tmp_path, args, message):
    (tmp_path / "short").write_text("Too short.")
    result = command_line("demo", *args, check=False, cwd=tmp_path)
    assert result.returncode == 1
    assert message in result.stderr
    assert "Traceback" not in result.stderr
