"""Each pair of features trains as one rank does, or is refused at validation.

A seeded sample of runs covers all pairs, with up to six features in each run.
"""

import itertools
import random

import pytest

from megatron_npu.errors import MegatronNpuError
from tests.data import corpus
from tests.harness import ranks as pools
from tests.harness.pretraining import run_pretrain
from tests.harness.watching import train
from tests.skips import needs_training
from tests.training.scripts import STYLES
from tests.training.test_converted_models import LORA

pytestmark = [needs_training, pytest.mark.npu, pytest.mark.newest]

JOB = (
    f"{STYLES['llama']} --num-layers 4 --hidden-size 32 --num-attention-heads 4 --seq-length 80 "
    "--max-position-embeddings 80 --num-experts 4 --moe-ffn-hidden-size 32 --moe-grouped-gemm "
    "--moe-shared-expert-intermediate-size 32 --moe-token-dispatcher-type alltoall "
    "--moe-aux-loss-coeff 0.01 --padded-vocab-size 512 --init-method-std 0.1 --hidden-dropout 0 "
    "--attention-dropout 0 --is-instruction-dataset --calculate-per-token-loss --split 1,0,0 "
    "--micro-batch-size 1 --global-batch-size 4 --train-iters 3 --lr 3e-3 --adam-eps 1e-5 "
    "--lr-decay-style constant --log-interval 1 --eval-iters 0 --num-workers 0 "
    "--use-distributed-optimizer"
)
# These change what is computed, so the run on one rank has them too.
OF_THE_JOB = {"packing": "--pack", "LoRA": LORA, "MTP": "--mtp-num-layers 1"}
STAGES = "--pipeline-model-parallel-size 2"
EXPERTS = "--expert-model-parallel-size 2 --expert-tensor-parallel-size 1"
# Megatron overlaps the all-to-all only in 16 bits, and fp16 rounds less than bf16.
HALF = "--fp16 --loss-scale 16 --accumulate-allreduce-grads-in-fp32"
FEATURES = OF_THE_JOB | {
    "TP": "--tensor-model-parallel-size 2 --sequence-parallel",
    "PP": STAGES,
    "VPP": f"{STAGES} --num-layers-per-virtual-pipeline-stage 1",
    "CP": "--context-parallel-size 2",
    "EP": EXPERTS,
    "swapped optimizer": "--swap-optimizer",
    "offloaded activations": "--fine-grained-activation-offloading --offload-modules core_attn "
    "attn_proj moe_act --min-offloaded-tensor-size 1",
    "gradient overlap": "--overlap-grad-reduce --overlap-param-gather",
    "shared expert overlap": "--moe-shared-expert-overlap",
    "all-to-all overlap": f"{EXPERTS} {HALF} --overlap-moe-expert-parallel-comm "
    "--delay-wgrad-compute",
    "full recomputation": "--recompute-granularity full --recompute-method uniform "
    "--recompute-num-layers 1",
    "recomputed norms": "--recompute-norm --recompute-activation-function",
    "resuming": "",
}
REFUSED = {
    ("LoRA", "shared expert overlap"): "LoRA is not supported with moe_shared_expert_overlap",
    ("PP", "all-to-all overlap"): "virtual_pipeline_model_parallel_size must be specified",
    ("shared expert overlap", "all-to-all overlap"): "disable moe_shared_expert_overlap",
}

# Megatron refuses these three together, although it takes any two of them.
TOO_MUCH = {"all-to-all overlap", "full recomputation", "offloaded activations"}
# These widen the tolerance, or leave others nothing to do. So a run with one of them counts only
# for the pairs that have it.
MASKING = {"all-to-all overlap", "full recomputation", "VPP"}
MOST_IN_A_RUN = 6


def flags_of(names):
    return " ".join(FEATURES[name] for name in names)


def can_run(names):
    fits_four_ranks = bool({"PP", "VPP"} & names) + len({"TP", "CP"} & names) <= 2
    return fits_four_ranks and not any({*refused} <= names for refused in (*REFUSED, TOO_MUCH))


def pairs_in(names):
    return {frozenset(pair) for pair in itertools.combinations(names, 2)}


def shown_by(names):
    return {pair for pair in pairs_in(names) if MASKING & names <= pair}


def sample():
    """Start each run from a pair that is missing, and add whatever covers further ones."""
    draw, missing = random.Random(0), set(filter(can_run, pairs_in(FEATURES)))
    while missing:
        names = set(draw.choice(sorted(map(sorted, missing))))
        for name in draw.sample([*FEATURES], len(FEATURES)):
            more = names | {name}
            is_possible = can_run(more) and len(more) <= MOST_IN_A_RUN
            if is_possible and len(shown_by(more) & missing) > len(shown_by(names) & missing):
                names = more
        missing -= shown_by(names)
        yield [name for name in FEATURES if name in names]


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    folder = tmp_path_factory.mktemp("chats")
    chats = corpus.json_lines(corpus.conversations(80, longest=6))
    corpus.preprocess(folder, chats, "--is-instruction-dataset")
    return f"{JOB} --data-path {folder}/out/p --tokenizer-name-or-path {corpus.tokenizer_path()}"


@pytest.fixture(scope="module")
def one_rank():
    pool = pools.forked_ranks(1)
    yield pool
    pool.close()


def steps(pool, flags):
    return train(pool, flags, small="").steps


def start(pool, flags, names, folder):
    """Save random weights, and return the flags that start from them under any layout."""
    once = "--train-iters 1 --no-save-optim --save"
    steps(pool, f"{flags} {flags_of({'MTP'} & {*names})} {once} {folder}/base")
    if "LoRA" not in names:
        return f"--load {folder}/base --finetune"
    steps(pool, f"{flags} {flags_of(names)} --load {folder}/base {once} {folder}/adapter")
    return f"--load {folder}/adapter --finetune"


@pytest.mark.parametrize(
    "names",
    [
        pytest.param(names, id=", ".join(names), marks=[pytest.mark.exhaustive] if number else [])
        for number, names in enumerate(sample())
    ],
)
def test_they_train_as_one_rank_does(one_rank, four_pretrainers, job, tmp_path, names):
    kept = [name for name in names if name in OF_THE_JOB]
    loading = start(one_rank, job, kept, tmp_path)
    flags = f"{job} {flags_of(names)}"
    precision, tolerance = (HALF, 5e-3) if HALF in flags else ("", 3e-4)
    expected = steps(one_rank, f"{job} {flags_of(kept)} {precision} {loading}")
    if "resuming" in names:
        steps(four_pretrainers, f"{flags} {loading} --save {tmp_path}/run --save-interval 2")
        loading = f"--load {tmp_path}/run --ckpt-step 2"
    actual = steps(four_pretrainers, f"{flags} {loading}")
    assert actual[3] == pytest.approx(expected[3], rel=tolerance)


def refusal(flags):
    with pytest.raises((MegatronNpuError, AssertionError)) as caught:
        run_pretrain(flags, small="")
    return str(caught.value)


@pytest.mark.exhaustive
@pytest.mark.parametrize("pair", REFUSED, ids=", ".join)
def test_the_others_are_refused(four_pretrainers, job, pair):
    assert REFUSED[pair] in four_pretrainers.call_all(refusal, f"{job} {flags_of(pair)}")[0]
