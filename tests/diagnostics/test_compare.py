import gzip
import math

import pytest

from megatron_npu.cli.main import main
from megatron_npu.diagnostics.compare.logs import LONGEST_LINE, read_log
from tests.harness.pretraining import printed_and_weights
from tests.skips import needs_training
from tests.training.scripts import data_flags

pytestmark = pytest.mark.host
START = "[before the start of training step] datetime: 2026-01-01 10:00:00\n"


def line(iteration, loss=None, norm=2.0, skipped=0, nans=0):
    loss = 8 / iteration**0.5 if loss is None else loss
    return (
        f" [2026-01-01 10:00:00] iteration {iteration:8d}/     100 | consumed samples: 8 |"
        + ("" if skipped or nans else f" lm loss: {loss:.6E} | z_loss: 1.0E+00 |")
        + ("" if skipped else f" loss scale: 1.0 | grad norm: {norm:.3f} |")
        + f" number of skipped iterations: {skipped:3d} | number of nan iterations: {nans:3d} |\n"
    )


def log(iterations=range(1, 9), **changes):
    return START + "".join(changes.get(f"at{i}") or line(i) for i in iterations)


@pytest.fixture
def compare(tmp_path, capsys):
    def compare(a, b, *options):
        for name, content in (("a.log", a), ("b.log", b)):
            (tmp_path / name).write_bytes(
                content if isinstance(content, bytes) else content.encode()
            )
        code = main(["compare", f"{tmp_path}/a.log", f"{tmp_path}/b.log", *map(str, options)])
        return code, "".join(capsys.readouterr())

    return compare


def test_it_lists_every_iteration_and_the_first_that_diverges(compare):
    b = log(at4=line(4, 4.1), at6=line(6, 9.0))
    code, output = compare(log(), b)
    assert output.splitlines()[4].split() == [
        *("4", "4.000000", "4.100000", "2.500%", "2.000", "2.000", "0.000%", "<")
    ]
    assert "first diverge at iteration 4: the loss is 4 in A and 4.1 in B" in output
    assert (code, "2 of 8 iterations" in output) == (1, True)
    assert "first diverge at iteration 6" in compare(log(), b, "--tolerance", 0.03)[1]
    assert compare(log(), b, "--tolerance", 2)[0] == 0


@pytest.mark.parametrize(
    ("changed", "words"),
    [
        (line(5, norm=2.2), "the gradient norm is 2 in A and 2.2 in B"),
        (line(5, norm=math.nan), "the gradient norm is 2 in A and nan in B"),
        (line(5, nans=1), "and nan in B"),
        (line(5, skipped=1), "A skipped 0 steps and B 1"),
    ],
)
def test_norms_nans_and_skipped_steps_diverge_too(compare, changed, words):
    code, output = compare(log(), log(at5=changed))
    assert (code, "iteration 5" in output, words in output) == (1, True, True)


def test_the_last_printed_digit_of_a_small_norm_is_no_divergence(compare):
    assert compare(log(at3=line(3, norm=0.004)), log(at3=line(3, norm=0.005)))[0] == 0


NOISE = " validation loss at iteration 4 | lm loss value: 1.0E+00 | lm loss PPL: 2.7E+00 |\n"
AS_SAVED = {
    "rank prefixes": "".join(f"[default7]:{text}" for text in log().splitlines(True)),
    "colours": "".join(f"\x1b[36m(pid=7)\x1b[0m{text}" for text in log().splitlines(True)),
    "two ranks": "".join(2 * text for text in log().splitlines(True)),
    "no newline between records": log().replace("|\n", "|"),
    "other output": log(at4=f"[rank3]: warning{line(4)[:-1]}saving\n{NOISE}"),
    "a progress bar": log().replace("\n", "\r 50%|##   | 4/8\r"),
    "Windows": b"\xef\xbb\xbf" + log().replace("\n", "\r\n").encode(),
    "pasted from a page": log().replace(" ", "\xa0"),
    "stray bytes": log().encode().replace(b"[2026", b"\xff\0[2026"),
    "resumed after a crash": log(range(1, 7), at6=line(6, 99.0)) + log(range(5, 9)),
    "cut, then resumed": log(range(1, 6))[:-90] + log(range(5, 9)),
    "parts out of order": log(range(5, 9)) + log(range(1, 5)),
}


@pytest.mark.parametrize("form", AS_SAVED)
def test_a_log_as_it_really_is_gives_the_clean_ones_result(compare, form):
    code, output = compare(log(), AS_SAVED[form], "--tolerance", 0)
    assert (code, "agree on all 8 common iterations" in output) == (0, True)


def test_a_last_line_cut_anywhere_is_left_out_or_right(tmp_path):
    path = tmp_path / "cut.log"
    path.write_text(log())
    whole = read_log(path).steps
    for missing in range(2, len(line(8))):
        path.write_text(log()[:-missing])
        assert read_log(path).steps == {i: whole[i] for i in range(1, 8)}


def test_it_says_what_it_left_out(compare):
    _, output = compare(log(), log(range(1, 5), at4=line(4, 1.0)) + log(range(4, 8))[:-30])
    assert "Only A has iterations 7, 8." in output
    assert "B logs iteration 4 again with other values" in output
    assert "B is cut short at iteration 7" in output
    assert "but A ends at 8 and B at 6" in output


def test_a_nan_in_both_runs_is_no_agreement_but_an_overflow_in_both_is(compare):
    assert compare(*[log(at3=line(3, nans=1))] * 2)[0] == 1
    code, output = compare(*[log(at3=line(3, skipped=1))] * 2)
    assert (code, "Loss: within 0.000% on 7" in output) == (0, True)


@pytest.mark.parametrize(
    "sign", ["  successfully loaded checkpoint from x at iteration 25\n", None]
)
def test_a_run_that_resumed_between_two_lines_has_another_mean_there(compare, sign):
    tens, resumed = range(10, 60, 10), [30, 40, 50] if sign else [26, 30, 40, 50]
    b = log([10, 20]) + (sign or "") + log(resumed, at30=line(30, 1.0))
    code, output = compare(log(tens), b)
    assert (code, "At iteration 30 a run resumed" in output) == (0, True)
    assert compare(log(tens), log(tens, at30=line(30, 1.0)))[0] == 1


def test_a_second_step_that_megatron_averaged_with_the_first_is_no_divergence(compare):
    mean = line(6, (8 / 5**0.5 + 8 / 6**0.5) / 2)
    code, output = compare(log(), log(range(1, 5)) + log(range(5, 9), at6=mean))
    assert (code, "At iteration 6 the losses agree if one is the mean" in output) == (0, True)
    assert compare(log(), log(at6=mean))[0] == 1


@pytest.mark.parametrize(
    ("b", "words"),
    [
        ("", "take the last node's output"),
        (log().encode("utf-16"), "plain UTF-8 text"),
        (gzip.compress(log().encode()), "plain UTF-8 text"),
        (log(range(20, 30)), "no iteration in common"),
        (log(range(2, 20, 2)), "one --log-interval"),
        (log([4, 8]), "one --log-interval"),
        (log().replace("4.000000E+00", "4,0"), "line 5: lm loss is '4,0'"),
        ("x" * LONGEST_LINE, "over 16 MiB"),
    ],
    ids=lambda value: repr(value)[:20],
)
def test_bad_input_gets_a_message_and_another_exit_code(compare, b, words):
    code, output = compare(log(), b)
    assert (code, words in output) == (2, True)


def test_a_missing_file_is_named(tmp_path, capsys):
    assert main(["compare", f"{tmp_path}/no.log", f"{tmp_path}/no.log"]) == 2
    assert "no.log: No such file" in capsys.readouterr().err


def test_the_plot_marks_the_divergence_and_takes_any_file_name(compare, tmp_path):
    from matplotlib.image import imread

    def has_red(*logs):
        assert main(["compare", *map(str, logs), "--plot", str(picture)]) in (0, 1)
        return (imread(picture)[..., :3] == (1, 0, 0)).all(-1).any()

    picture, odd = tmp_path / "plot.png", tmp_path / r"$\nonsense{$.log"
    odd.write_text(log(at5=line(5, nans=1)))
    assert compare(log(), log(), "--plot", tmp_path / "missing/plot.png")[0] == 2
    assert compare(log(), log(), "--plot", tmp_path / "a.log")[0] == 2
    assert not has_red(tmp_path / "a.log", tmp_path / "b.log")
    assert has_red(tmp_path / "a.log", odd)
    assert len(list(tmp_path.iterdir())) == 4


@needs_training
def test_it_reads_what_this_megatron_prints(compare, pretrainers):
    def printed(flags=""):
        runs = pretrainers.call_all(printed_and_weights, f"{data_flags()} --log-throughput {flags}")
        return "".join(text for text, _ in runs)

    fused = printed()
    assert "agree on all 4" in compare(fused, printed("--optimization-level 0"))[1]
    assert "first diverge at iteration" in compare(fused, printed("--lr 1e-4"))[1]


def test_a_run_that_broke_off_fails_unless_that_is_expected(compare):
    whole, short = log(range(1, 101)), log([1])
    for pair in ((whole, short), (short, whole)):
        code, output = compare(*pair)
        assert (code, "stops at iteration 1 of 100" in output) == (1, True)
    assert compare(whole, short, "--allow-unfinished")[0] == 0
    assert compare(whole, short + "[exiting program at iteration 1] datetime: 2026\n")[0] == 0
    assert compare(whole, short.replace("     100", "       1"))[0] == 0
