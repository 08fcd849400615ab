"""Packed conversations, and documents under --reset-attention-mask, never see each other."""

import functools
import itertools
import re

import numpy
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from megatron_npu.data.packing import Packs
from tests.checkpoints.families import published, reference
from tests.checkpoints.test_families import norm_of_the_gradients
from tests.data import corpus
from tests.harness.watching import train
from tests.skips import needs_training
from tests.support import ON_NPU
from tests.training.runs import RUN, observe, under_each_script
from tests.training.scripts import STYLES
from tests.training.test_converted_models import LORA
from tests.training.test_padding import SMALL_MOE, from_one_checkpoint

CHATS = corpus.conversations(20, longest=6)
LENGTH = 80  # which takes these conversations in four sequences
CP = "--context-parallel-size 2"
LAYOUTS = {
    "DP": "--micro-batch-size 2",
    "TP": "--tensor-model-parallel-size 2 --sequence-parallel --micro-batch-size 4",
    "PP, recomputed": "--pipeline-model-parallel-size 2 --recompute-granularity full "
    "--recompute-method uniform --recompute-num-layers 1",
    "ring": f"{CP} --micro-batch-size 2",
    "Ulysses": f"{CP} --cp-comm-type a2a --micro-batch-size 2",
    "all-gather": f"{CP} --cp-comm-type allgather",
    "plain operators": "--optimization-level 0",
    "FSDP": "--use-torch-fsdp2",
}
MODELS = {"qwen3_moe": "--expert-model-parallel-size 2", "mixtral": CP, "deepseek_v3": CP}
MODELS |= {"gpt2": "", "bloom": ""}


@given(st.lists(st.integers(1, 20), min_size=1))
def test_each_item_is_in_one_sequence_that_has_room_for_it(sizes):
    packs = Packs(numpy.arange(len(sizes)), numpy.array(sizes), 20)
    held = [packs[n] for n in range(len(packs))]
    assert sorted(item for items in held for item in items) == [*range(len(sizes))]
    filled = sorted(sum(sizes[item] for item in items) for items in held)
    assert filled[-1] <= 20
    assert len(filled) == 1 or filled[0] + filled[1] > 20  # no two could have been one


def test_lengths_like_a_chat_sets_leave_little_padding():
    lengths = numpy.random.default_rng(0).lognormal(6.5, 0.8, 20_000).clip(8, 4096).astype(int)
    packs = Packs(numpy.arange(len(lengths)), lengths, 4096)
    assert lengths.sum() / (len(packs) * 4096) > 0.98


def step_of_transformers(folder, samples):
    """The loss and the gradient norm, from each (ids, labels) alone and unpadded."""
    model = reference(folder).requires_grad_()
    logits = torch.cat([model(torch.tensor([ids])).logits[0] for ids, _ in samples])
    loss = F.cross_entropy(logits, torch.tensor([x for _, labels in samples for x in labels]))
    loss.backward()
    return loss.item(), norm_of_the_gradients(model)


def samples_of(conversations):
    tokenizer, samples = corpus.tokenizer(), []
    for chat in conversations:
        texts = f"<s><user>{chat['instruction']}</s>\n<assistant>", f"{chat['output']}</s>\n"
        prompt, answer = tokenizer(texts, add_special_tokens=False).input_ids
        samples.append(((prompt + answer)[:-1], [-100] * (len(prompt) - 1) + answer))
    return samples


@functools.cache
def expected(family):
    return step_of_transformers(published(family), samples_of(CHATS))


@pytest.fixture(scope="module")
def chats(tmp_path_factory):
    folder = tmp_path_factory.mktemp("chats")
    corpus.preprocess(folder, corpus.json_lines(CHATS), "--is-instruction-dataset")
    flags = f"--data-path {folder}/out/p --is-instruction-dataset --seq-length {LENGTH}"
    return f"{flags} --calculate-per-token-loss --global-batch-size 4"


def check(outcome, loss, norm):
    assert outcome.logged() == pytest.approx([loss], abs=1e-4)
    assert outcome.grad_norms == pytest.approx([norm], rel=1e-4)


@needs_training
@under_each_script
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.variations(*(f"{x}-ours" for x in [*LAYOUTS][4:]), "TP-ours")
def test_a_packed_step_is_transformers(pretrainers, chats, layout, script):
    flags = f"{chats} --load {published('llama')} --pack {LAYOUTS[layout]}"
    outcome = observe(pretrainers, flags, script=script)
    assert "fill 4 sequences" in outcome.notices
    check(outcome, *expected("llama"))


@needs_training
def test_and_so_is_an_unpacked_one(pretrainers, chats):
    flags = f"{chats} --load {published('llama')} --global-batch-size {len(CHATS)}"
    check(observe(pretrainers, flags), *expected("llama"))


@needs_training
@pytest.mark.parametrize("family", MODELS)
@pytest.mark.variations(*[*MODELS][1:])
def test_with_experts_windows_mla_learned_positions_or_alibi(pretrainers, chats, family):
    flags = (
        f"{chats} --load {published(family)} --neat-pack --reset-attention-mask {MODELS[family]}"
    )
    check(observe(pretrainers, flags), *expected(family))


@needs_training
@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "layout",
    [
        "--context-parallel-size 4",
        "--context-parallel-size 4 --cp-comm-type a2a+p2p "
        "--hierarchical-context-parallel-sizes 2 2",
        f"{CP} --pipeline-model-parallel-size 2 --micro-batch-size 2",
    ],
)
def test_on_four_ranks(four_pretrainers, chats, layout):
    flags = f"{chats} --load {published('llama')} --pack {layout}"
    check(observe(four_pretrainers, flags), *expected("llama"))


@needs_training
@pytest.mark.parametrize("layout", ["", pytest.param(CP, marks=pytest.mark.exhaustive)])
@pytest.mark.releases(since="0.14", reason="earlier MTP has no context parallelism")
def test_mtp_and_the_routers_bias_see_no_other_conversation(pretrainers, chats, tmp_path, layout):
    flags = f"{chats} {SMALL_MOE} --tokenizer-name-or-path {corpus.tokenizer_path()}"
    flags += " --moe-router-enable-expert-bias --moe-router-score-function sigmoid"
    flags = from_one_checkpoint(pretrainers, f"{flags} --mtp-num-layers 2 --lr 0", tmp_path)
    # MTP weighs each micro-batch on its own, so each run has one.
    alone = f"--tensor-model-parallel-size {1 if layout else 2} {layout or '--sequence-parallel'}"
    sizes = "--micro-batch-size {0} --global-batch-size {0}"
    packed = observe(pretrainers, f"{flags} {alone} --pack --seq-length 96 {sizes.format(4)}")
    single = observe(pretrainers, f"{flags} {alone} {sizes.format(len(CHATS))}")
    assert "fill 4 sequences" in packed.notices
    check(packed, *single.logged(), *single.grad_norms)
    assert packed.buffers == single.buffers


@needs_training
def test_a_packed_lora_run_resumes_exactly(pretrainers, chats, tmp_path):
    flags = f"{chats} {RUN.replace('--seq-length 32', '')} {LORA} --pack --train-iters 5"
    flags += f" --use-checkpoint-args --pretrained-checkpoint {published('llama')}"
    flags += f" --load {tmp_path}"
    whole = train(pretrainers, f"{flags} --save {tmp_path} --save-interval 3", small="")
    resumed = train(pretrainers, f"{flags} --ckpt-step 3", small="")
    assert [*resumed.steps] == [4, 5]
    resumed.assert_ends_as(whole)


@pytest.fixture(scope="module")
def documents(tmp_path_factory):
    """Each sample is the same 32 tokens. Return the flags, and the documents with their labels."""
    from megatron.core.datasets.indexed_dataset import IndexedDatasetBuilder

    prefix, ends = tmp_path_factory.mktemp("documents") / "text", [0, 1, 6, 19, 20, 32]
    tokens = torch.arange(10, 42)
    tokens[[end - 1 for end in ends[1:-1]]] = corpus.tokenizer().eos_token_id
    builder = IndexedDatasetBuilder(f"{prefix}.bin")
    builder.add_document(tokens, [32])
    builder.finalize(f"{prefix}.idx")
    spans = [slice(a, b) for a, b in itertools.pairwise(ends)]
    samples = [(tokens[at].tolist(), tokens.roll(-1)[at].tolist()) for at in spans]
    return f"--data-path {prefix} --reset-attention-mask --global-batch-size 4", samples


@needs_training
@under_each_script
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.variations(*(f"{x}-ours" for x in LAYOUTS if x not in ("TP", "all-gather")))
def test_documents_end_at_their_last_token(pretrainers, documents, layout, script):
    flags = f"{documents[0]} --load {published('llama')} {LAYOUTS[layout]}"
    step = step_of_transformers(published("llama"), documents[1])
    check(observe(pretrainers, flags, script=script), *step)


def largest_tensor(flags):
    from tests.harness.pretraining import printed_and_weights
    from tests.support import Calls

    with Calls() as calls:
        printed_and_weights(flags)
    return calls.largest, calls.npu


@needs_training
def test_no_tensor_is_quadratic_in_the_length(pretrainers, documents):
    flags = f"{documents[0]} {STYLES['llama']} --train-iters 1 --eval-iters 0 --split 1,0,0"
    flags += " --seq-length 4096 --max-position-embeddings 4096 --num-layers 1 --vocab-size 63"
    flags += " --global-batch-size 2 --micro-batch-size 1 --attention-dropout 0"
    largest, kernels = pretrainers.call(largest_tensor, flags)
    assert largest <= 2048**2  # the triangle that the kernel takes at any length
    assert ("npu_fusion_attention" in kernels) == ON_NPU


@needs_training
@pytest.mark.host
@under_each_script
def test_mindspeeds_launch_line_trains_on_a_raw_file(pretrainers, tmp_path, script):
    (raw := tmp_path / "chats.json").write_text(corpus.json_lines(CHATS), encoding="utf-8")
    flags = f"--load {published('llama')} --data-path {raw} --stage sft --prompt-type qwen3"
    flags += (
        " --no-pad-to-seq-lengths --pad-to-multiple-of 2 --padded-samples --enable-thinking true"
    )
    flags += f" --seq-length {LENGTH} --train-iters 1 --lr 1 --log-interval 1 --num-workers 0"
    flags += f" --global-batch-size 20 --calculate-per-token-loss --save {tmp_path}/run"
    outcome = observe(pretrainers, flags, common="", script=script)
    check(outcome, *expected("llama"))
    assert "the chat template is the tokenizer's own" in outcome.notices
    assert re.search(r"saved checkpoint from iteration +1", outcome.printed)


@needs_training
@pytest.mark.host
def test_a_short_line_saves_resumes_and_never_runs_out_of_data(pretrainers, chats, tmp_path):
    prefix = chats.split()[1]
    flags = f"--is-instruction-dataset --seq-length {LENGTH} --lr 1e-3 --num-workers 0"
    flags += f" --save {tmp_path} --log-interval 1 --override-opt_param-scheduler"
    first = f"{flags} --load {published('llama')} --train-iters 1"
    too_long = f"{first} --train-iters 99 --data-path {prefix} {prefix} --split 1,0,0"
    assert "give each path a weight" in observe(pretrainers, too_long, common="").error
    assert observe(pretrainers, f"{first} --train-data-path {prefix}", common="").logged()
    again = f"{flags} --load {tmp_path} --train-iters 3 --data-path {prefix} --split 1,0,0"
    assert len(observe(pretrainers, again, common="").logged()) == 2
