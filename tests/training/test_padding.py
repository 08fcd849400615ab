"""Neither padding, the layout nor the script changes a loss or a gradient."""

import functools
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

from megatron_npu.data.chat import IGNORED, Conversation, encode_chat
from megatron_npu.data.chat_template import ChatTemplate
from tests.checkpoints import families
from tests.checkpoints.families import convert, converted, publish, published, reference
from tests.data import corpus
from tests.skips import needs_checkout, needs_training, release_in
from tests.support import forked
from tests.training.runs import NVIDIAS, RUN, observe, under_each_script
from tests.training.scripts import logged

pytestmark = needs_training

# Short beside the padded length, and with answers that fall on one context-parallel rank.
CHATS = [
    {"instruction": "the cat sat on the mat and then", "output": "ran"},
    {"instruction": "a dog", "output": "sat under the tree and then ran slowly on the mat"},
]
COEFFICIENT = 3.0  # so that the balancing loss is much of the gradient
PER_TOKEN = "--calculate-per-token-loss"
LAYOUTS = {
    "data": "",
    "sequence": "--tensor-model-parallel-size 2 --sequence-parallel",
    "context": "--context-parallel-size 2",
    "experts": "--expert-model-parallel-size 2",
    "pipeline, recomputed": "--pipeline-model-parallel-size 2 --recompute-granularity full "
    "--recompute-method uniform --recompute-num-layers 1",
}


@pytest.fixture(scope="module")
def chats(tmp_path_factory):
    folder = tmp_path_factory.mktemp("chats")
    corpus.preprocess(folder, corpus.json_lines(CHATS), "--is-instruction-dataset")
    return f"--data-path {folder}/out/p --is-instruction-dataset --seq-length 128"


@functools.cache
def expected(folder, per_token=False, z_coefficient=0.0, in_one_micro_batch=False):
    """Transformers' balancing loss and gradient norm, from each conversation alone and unpadded."""
    from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func

    model = reference(folder).requires_grad_()
    losses, extras, balances, counts = [], [], [], []
    for chat in CHATS:
        roles = {"user": chat["instruction"], "assistant": chat["output"]}
        turns = [{"role": role, "content": content} for role, content in roles.items()]
        ids, labels = map(
            torch.tensor, *encode_chat(ChatTemplate(corpus.tokenizer()), Conversation(turns))
        )
        output = model(ids[None, :-1], output_router_logits=True)
        # Megatron divides by the top k, and adds the layers' losses up.
        layers = [load_balancing_loss_func((x,), 4, 2) / 2 for x in output.router_logits]
        z_loss = sum(x.logsumexp(-1).square().mean() for x in output.router_logits)
        loss = F.cross_entropy(output.logits[0], labels[1:])
        losses.append(loss)
        extras.append(COEFFICIENT * sum(layers) + z_coefficient * z_loss)
        balances.append(sum(layers).item() / len(layers))
        counts.append(int((labels[1:] != IGNORED).sum()) if per_token else 1)
    shares = torch.tensor(counts) / sum(counts)
    extra = torch.stack(extras).mean() if in_one_micro_batch else torch.stack(extras) @ shares
    (torch.stack(losses) @ shares + extra).backward()
    norm = torch.stack([param.grad.norm() for param in model.parameters()]).norm().item()
    return sum(balances) / len(balances), norm


def mixtral(chats, flags):
    model = f"--load {converted('mixtral')} --use-checkpoint-args"
    return f"{chats} {model} --moe-aux-loss-coeff {COEFFICIENT} {flags}"


@under_each_script
@pytest.mark.parametrize("per_token", [False, True], ids=["mean", "per token"])
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.variations(
    "data-mean-ours",
    "experts-per token-ours",
    "sequence-mean-ours",
    "pipeline, recomputed-per token-ours",
)
def test_padding_stays_out_of_the_routers_losses(pretrainers, chats, layout, per_token, script):
    flags = f"{LAYOUTS[layout]} --moe-z-loss-coeff 0.1 {PER_TOKEN if per_token else ''}"
    outcome = observe(pretrainers, mixtral(chats, flags), script=script)
    balance, norm = expected(published("mixtral"), per_token, z_coefficient=0.1)
    assert outcome.grad_norms == pytest.approx([norm], rel=1e-4)
    if release_in(since="0.13"):  # 0.12 logs it to TensorBoard only
        assert outcome.logged("load_balancing_loss")[-1] == pytest.approx(balance, abs=1e-4)


@under_each_script
def test_the_loss_per_sequence_takes_each_sequences_own_length(pretrainers, chats, script):
    flags = (
        f"{LAYOUTS['sequence']} --micro-batch-size 2 --moe-router-load-balancing-type seq_aux_loss"
    )
    outcome = observe(
        pretrainers, mixtral(chats, f"{flags} --tokenizer-padding-side left"), script=script
    )
    _, norm = expected(published("mixtral"), per_token=True, in_one_micro_batch=True)
    assert outcome.grad_norms == pytest.approx([norm], rel=1e-4)


SMALL_MOE = (
    "--num-layers 2 --hidden-size 64 --num-attention-heads 4 --max-position-embeddings 256 "
    "--position-embedding-type rope --disable-bias-linear --swiglu --hidden-dropout 0 "
    "--attention-dropout 0 --init-method-std 0.2 --tokenizer-type "
    "PretrainedFromHF --num-experts 8"
)
ROUTERS = {
    "expert bias": "--moe-router-enable-expert-bias --moe-router-score-function sigmoid "
    "--moe-router-bias-update-rate 0.1",
    "capacity": "--moe-expert-capacity-factor 0.7 --moe-token-dispatcher-type alltoall "
    "--expert-model-parallel-size 2",
    "sinkhorn": "--moe-router-load-balancing-type sinkhorn",
}


def from_one_checkpoint(pool, flags, folder):
    observe(pool, f"{flags} --save {folder} --save-interval 1 --no-save-optim")
    return f"{flags} --load {folder} --finetune"


@pytest.mark.parametrize("router", ROUTERS)
@pytest.mark.variations("sinkhorn")
def test_more_padding_changes_no_route(pretrainers, chats, tmp_path, router):
    flags = (
        f"{chats} {SMALL_MOE} --tokenizer-name-or-path {corpus.tokenizer_path()} {ROUTERS[router]}"
    )
    flags = from_one_checkpoint(pretrainers, flags, tmp_path)
    short, long = (observe(pretrainers, f"{flags} --seq-length {n}") for n in (32, 256))
    assert short.grad_norms == pytest.approx(long.grad_norms, rel=1e-5)
    assert short.buffers == long.buffers
    assert ("expert_bias" in str(short.buffers)) == (router == "expert bias")


@needs_checkout
def test_the_middle_stages_of_nvidias_script_know_the_padding_and_the_mask(tmp_path, chats):
    model = publish(
        "mixtral", families.SETTINGS["mixtral"] | {"num_hidden_layers": 3}, tmp_path / "a"
    )
    flags = (
        f"{RUN} {chats} --load {convert(model, tmp_path / 'b')} --use-checkpoint-args "
        f"--moe-aux-loss-coeff {COEFFICIENT} --pipeline-model-parallel-size 3 "
        "--tokenizer-padding-side left"
    )
    steps = logged(forked("-m", "megatron_npu.run", Path(NVIDIAS), *flags.split(), ranks=3))
    assert steps[1][1] == pytest.approx(expected(model)[1], abs=2e-3)


@under_each_script
@pytest.mark.parametrize("per_token", ["", PER_TOKEN], ids=["mean", "per token"])
@pytest.mark.variations("per token-ours")
@pytest.mark.releases(since="0.14", reason="earlier MTP has no context parallelism")
def test_mtp_on_conversations_trains_under_context_parallelism_as_without(
    pretrainers, chats, tmp_path, per_token, script
):
    model = (
        SMALL_MOE.removesuffix("--num-experts 8")
        + f"--tokenizer-name-or-path {corpus.tokenizer_path()}"
    )
    flags = f"{chats} {model} --mtp-num-layers 1 --mtp-loss-scaling-factor 1 {per_token}"
    flags = from_one_checkpoint(pretrainers, flags, tmp_path)
    whole, split = (
        observe(pretrainers, f"{flags} {x}", script=script) for x in ("", LAYOUTS["context"])
    )
    assert split.grad_norms == pytest.approx(whole.grad_norms, rel=1e-4)
    assert len(whole.grad_norms) == 1


def test_where_padding_still_decides_a_route_that_is_said(pretrainers, chats):
    flags = f"{chats} {SMALL_MOE} --tokenizer-name-or-path {corpus.tokenizer_path()}"
    flags += " --moe-expert-capacity-factor 0.7 --context-parallel-size 2"
    assert "still depends on how far a batch is padded" in observe(pretrainers, flags).notices
