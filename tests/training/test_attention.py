"""Attention's flags through Megatron's own command line and loop."""

import pytest

from tests.harness.pretraining import run_pretrain
from tests.skips import CHECKOUT, needs_checkout, needs_training
from tests.training.scripts import STYLES, data_flags, logged, pretrain_forked

pytestmark = needs_training
EXACT = "--hidden-dropout 0 --attention-dropout 0 --init-method-std 0.1 --eval-iters 0"
DEEPSEEK = (
    "--normalization RMSNorm --swiglu --position-embedding-type rope --disable-bias-linear "
    "--multi-latent-attention --qk-layernorm --q-lora-rank 24 --kv-lora-rank 32 --qk-head-dim 24 "
    "--qk-pos-emb-head-dim 8 --v-head-dim 16 --mtp-num-layers 1"
)


@pytest.fixture
def steps(pretrainers):
    def run(flags):
        history, _ = pretrainers.call_all(run_pretrain, f"{data_flags()} {EXACT} {flags}")[-1]
        assert list(history) == [1, 2, 3, 4]
        return [value for step in history.values() for value in step]

    return run


@pytest.mark.parametrize(
    "flags",
    [
        "--context-parallel-algo ulysses_cp_algo",
        # The ranks then have unequal numbers of unmasked tokens.
        "--reset-attention-mask --reset-position-ids --eod-mask-loss",
    ],
    ids=["ulysses", "documents"],
)
@pytest.mark.variations("ulysses")
def test_context_parallelism_trains_as_data_parallelism(steps, flags):
    flags = f"{STYLES['llama']} {flags}"
    assert steps(f"{flags} --context-parallel-size 2") == pytest.approx(steps(flags), abs=1.1e-3)


@needs_checkout
def test_nvidias_script_trains_under_context_parallelism(steps):
    script, flags = ("-m", "megatron_npu.run", f"{CHECKOUT}/pretrain_gpt.py"), STYLES["llama"]
    theirs = logged(pretrain_forked(f"{EXACT} {flags} --context-parallel-size 2", script, ranks=2))
    values = [value for step in theirs.values() for value in step]
    assert values == pytest.approx(steps(flags), abs=1.1e-3)


def test_the_originals_flags_are_megatrons_settings(steps):
    rope = STYLES["llama"]
    ours = "--use-partial-rope --pre-tockens 65536 --next-tockens 0 --shape-order BSND"
    partial = steps(f"{rope} {ours}")
    assert partial == steps(f"{rope} --rotary-percent 0.5 --rotary-interleaved")
    assert partial != steps(f"{rope} {ours} --sliding-window 4")


def test_alibi_changes_the_model_and_both_its_forms_agree(steps):
    alibi = "--position-embedding-type alibi"
    plain = steps(alibi)
    assert plain == steps(f"{alibi} --square-alibi-mask --fill-neg-inf")
    assert plain != steps("--position-embedding-type none")


@pytest.mark.parametrize(
    "layout",
    [
        "--pipeline-model-parallel-size 2",
        pytest.param(
            "--context-parallel-size 2",
            marks=pytest.mark.releases(since="0.14", reason="MTP works beside it from 0.14"),
        ),
    ],
)
@pytest.mark.variations("--context-parallel-size 2")
def test_a_deepseek_style_model_trains(steps, layout):
    history = steps(f"{DEEPSEEK} {layout} --bf16 --attention-dropout 0.1")
    assert history[-2] < history[0] - 0.1
