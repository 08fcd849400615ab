"""Where a run starts, and what it must not write over."""

import shutil

import pytest

from megatron_npu.checkpoints.formats.torch_dist import TRACKER
from tests.checkpoints.families import command, converted, published
from tests.data import corpus
from tests.harness import watching
from tests.skips import needs_training
from tests.support import forked
from tests.training.runs import RUN, observe, under_each_script
from tests.training.scripts import SMALL, STYLES, data_flags, logged, pretrain_forked

pytestmark = [needs_training, pytest.mark.host]

MODEL = f"{SMALL} {STYLES['llama']} --eval-iters 0 --hidden-dropout 0 --attention-dropout 0"


def run(pool, flags, script=None):
    return observe(pool, f"{data_flags()} {flags}", MODEL, script)


@pytest.fixture(scope="module")
def first_stage(pretrainers, tmp_path_factory):
    folder = tmp_path_factory.mktemp("first")
    return folder, run(pretrainers, f"--save {folder} --save-interval 2").grad_norms


@pytest.fixture
def saved(first_stage, tmp_path):
    return shutil.copytree(first_stage[0], tmp_path / "saved")


@under_each_script
def test_one_iterations_folder_is_loaded(pretrainers, first_stage, tmp_path, script):
    folder, norms = first_stage
    resumed = run(pretrainers, f"--load {folder}/iter_0000002", script)
    assert resumed.grad_norms == pytest.approx(norms[2:], rel=1e-5)
    alone = shutil.copytree(folder / "iter_0000002", tmp_path / "best")
    assert "is one iteration's folder" in run(pretrainers, f"--load {alone}", script).error


def test_it_gives_its_arguments_too_and_so_does_a_pretrained_checkpoint(pretrainers, tmp_path):
    base = converted("qwen3")
    losses = [
        observe(pretrainers, f"{data_flags()} --use-checkpoint-args {source}").logged()
        for source in (
            f"--load {base}",
            f"--load {base}/release",
            f"--load {tmp_path} --pretrained-checkpoint {base}",
        )
    ]
    assert losses[0] == losses[1] == losses[2] != []


@under_each_script
def test_a_second_stage_that_would_train_nothing_is_refused(pretrainers, saved, tmp_path, script):
    flags = f"--load {saved} --save {tmp_path}/second --save-interval 9"
    assert "pass --finetune" in run(pretrainers, flags, script).error
    assert len(run(pretrainers, f"{flags} --finetune --train-iters 1", script).logged()) == 1


@under_each_script
def test_a_repeated_line_does_not_write_over_its_result(pretrainers, first_stage, saved, script):
    for start in ("", f"--load {first_stage[0]} --finetune", f"--load {saved} --finetune"):
        error = run(pretrainers, f"{start} --save {saved} --save-interval 2", script).error
        assert f"--save {saved} holds iteration 4" in error
    assert (saved / TRACKER).read_text() == "4"


def test_a_relaunch_that_drops_the_optimizers_state_is_told(pretrainers, saved):
    flags = f"--load {saved} --save {saved} --save-interval 9 --ckpt-step 2 --no-load-optim"
    notices = watching.train(pretrainers, flags, small=MODEL).notices
    assert "--no-load-optim the run goes on from iteration 2 with a new optimizer" in notices
    assert "--no-load-rng" not in notices


@pytest.mark.parametrize("content", ["", "\0", "4 latest", "-1", "3", None], ids=repr)
def test_a_tracker_that_makes_no_sense_is_refused(pretrainers, saved, tmp_path, content):
    for path in saved.glob("latest_*"):
        path.unlink()
    if content is not None:
        (saved / TRACKER).write_text(content)
        shutil.copytree(converted("qwen3") / "release", saved / "release")
        assert "The folder has release, 2, 4." in command("convert", saved, tmp_path / "out")
    assert "2, 4." in run(pretrainers, f"--load {saved} --save {saved} --save-interval 2").error


def test_a_load_that_megatron_gives_up_is_an_error(pretrainers, saved):
    for path in saved.glob("latest_*"):
        path.unlink()
    (saved / TRACKER).write_text("2", encoding="utf-8-sig")
    assert "could not load" in run(pretrainers, f"--load {saved}").error


KILLED_AT_THE_TRACKER = """
import io, os, sys
from megatron_npu.pretrain_gpt import main
def die_once_it_is_open(event, args):
    is_tracker = event == "open" and "latest_checkpointed" in str(args[0]) and "w" in str(args[1])
    if is_tracker and os.path.exists(os.environ["SECOND"]):
        os.close(os.open(args[0], os.O_WRONLY | os.O_CREAT | os.O_TRUNC))
        os._exit(9)
sys.addaudithook(die_once_it_is_open)
main()
"""


def test_a_kill_at_the_tracker_leaves_the_last_one_and_a_restart_cleans_up(tmp_path):
    words = f"{MODEL} {data_flags()} --load {tmp_path} --save {tmp_path} --save-interval 2".split()
    second = tmp_path / "iter_0000004"
    assert forked("-c", KILLED_AT_THE_TRACKER, *words, check=False, SECOND=second).returncode == 9
    assert (tmp_path / TRACKER).read_text() == "2"
    assert list(tmp_path.glob(".*.partial"))
    forked(
        "-m",
        "megatron_npu.pretrain_gpt",
        *words,
        "--train-iters",
        6,
        "--override-opt_param-scheduler",
    )
    assert not list(tmp_path.glob(".*.partial"))


def test_an_earlier_iteration_in_the_torch_format_gets_its_own_optimizer(pretrainers, tmp_path):
    flags = "--ckpt-format torch --use-distributed-optimizer --bf16"
    whole = run(pretrainers, f"{flags} --save {tmp_path} --save-interval 2").grad_norms
    assert run(pretrainers, f"{flags} --load {tmp_path} --ckpt-step 2").grad_norms == whole[2:]


def test_a_tokenizer_in_the_save_folder_is_not_replaced(pretrainers, tmp_path):
    (tmp_path / "tokenizer").mkdir()
    (notes := tmp_path / "tokenizer/notes.txt").write_text("mine")
    (theirs := tmp_path / "tokenizer/tokenizer.json").write_text("{}")
    flags = f"{data_flags()} --load {converted('qwen3')} --use-checkpoint-args"
    flags += f" --save {tmp_path} --save-interval 1"
    assert "is not that of this run's tokenizer" in observe(pretrainers, flags).error
    assert theirs.read_text() == "{}"
    theirs.unlink()
    assert observe(pretrainers, flags).logged()
    assert (notes.read_text(), theirs.exists()) == ("mine", True)


FULL_DISK = """
import resource, runpy
resource.setrlimit(resource.RLIMIT_FSIZE, (150_000, 150_000))
runpy.run_module("{}", run_name="__main__")
"""


@pytest.mark.parametrize(
    "flags", ["--ckpt-format torch_dist", "--ckpt-format torch", "--use-torch-fsdp2"]
)
@pytest.mark.variations("--use-torch-fsdp2")
def test_a_full_disk_is_named(tmp_path, flags):
    words = f"{MODEL} {data_flags()} {flags} --save {tmp_path} --save-interval 1".split()
    result = forked("-c", FULL_DISK.format("megatron_npu.pretrain_gpt"), *words, check=False)
    assert "the disk is full" in result.stderr.strip().splitlines()[-1]
    assert not (tmp_path / TRACKER).exists()


def test_convert_names_a_full_disk_too(first_stage, tmp_path):
    for source in (first_stage[0], published("llama")):
        result = forked(
            "-c", FULL_DISK.format("megatron_npu"), "convert", source, tmp_path / "out", check=False
        )
        assert "the disk is full" in result.stderr.splitlines()[-1]
        assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "flags", ["--ckpt-format torch_dist", "--ckpt-format torch", "--use-torch-fsdp2"]
)
@pytest.mark.variations("--use-torch-fsdp2")
def test_a_truncated_checkpoint_is_named(pretrainers, tmp_path, flags):
    run(
        pretrainers,
        f"{flags} --save {tmp_path}/a --save-interval 2 --exit-interval 9 --train-iters 2",
    )
    for path in (*tmp_path.rglob("*.distcp"), *tmp_path.rglob("model_optim_rng.pt")):
        path.write_bytes(path.read_bytes()[:20_000])
    words = f"{MODEL} {data_flags()} {flags} --load {tmp_path}/a --finetune".split()
    result = forked("-m", "megatron_npu.pretrain_gpt", *words, check=False)
    assert result.returncode
    assert "cut short" in result.stderr
    assert "cut short" in command("convert", tmp_path / "a", tmp_path / "b")


def test_a_split_that_leaves_a_part_empty_is_named(pretrainers, tmp_path):
    corpus.preprocess(
        tmp_path, corpus.json_lines(corpus.conversations(40)), "--is-instruction-dataset"
    )
    corpus.preprocess(tmp_path, corpus.json_lines({"text": x} for x in corpus.sentences(40)))
    common = f"--load {converted('qwen3')} --use-checkpoint-args --split 969,30,1 --eval-iters 1"
    for data in ("p --is-instruction-dataset", "p_text_document", "p_text_document --eval-iters 0"):
        words = f"{RUN} {common} --data-path {tmp_path}/out/{data}".split()
        errors = forked("-m", "megatron_npu.pretrain_gpt", *words, check=False).stderr
        assert "--split 969,30,1 leaves the part test none of the 40" in errors


@under_each_script
@pytest.mark.releases(since="0.14", reason="the flag came then")
def test_full_validation(pretrainers, script):
    outcome = run(
        pretrainers, "--full-validation --micro-batch-size 1 --eval-iters 1 --train-iters 1", script
    )
    assert "on validation set | lm loss value" in outcome.printed
    assert "on test set | lm loss value" in outcome.printed


MTP = (
    "--mtp-num-layers 1 --mtp-loss-scaling-factor 1 --position-embedding-type rope "
    "--hidden-dropout 0 --attention-dropout 0 --eval-iters 0 --init-method-std 0.1"
)


@pytest.mark.parametrize("flags", ["", "--use-deter-comp", "--optimization-level 0"])
@pytest.mark.variations("", "--optimization-level 0")
def test_tied_embeddings_with_mtp_train_and_save_on_pipeline_stages(tmp_path, flags):
    def train(more, ranks):
        return logged(pretrain_forked(f"{MTP} {flags} {more}", ranks=ranks))

    train(f"--train-iters 1 --save {tmp_path}/a --save-interval 1", 1)
    expected = train(f"--load {tmp_path}/a --finetune", 1)
    stages = "--pipeline-model-parallel-size 2"
    steps = train(
        f"--load {tmp_path}/a --finetune {stages} --save {tmp_path}/b --save-interval 2", 2
    )
    assert [*steps.values()] == [pytest.approx(step, abs=2e-3) for step in expected.values()]
    resumed = train(f"--load {tmp_path}/b --ckpt-step 2 {stages}", 2)
    assert [norm for _, norm in resumed.values()] == [steps[3][1], steps[4][1]]
