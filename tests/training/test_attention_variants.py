"""DeepSeek-V3.2 and Qwen3-Next train as in Transformers, beyond the top-k and several chunks."""

import functools
import re

import pytest
import torch
import torch.nn.functional as F
from megatron.core.datasets.indexed_dataset import IndexedDatasetBuilder

from megatron_npu.checkpoints.model import StoredModel
from megatron_npu.features import sparse_attention
from megatron_npu.generation.loading import load_model
from megatron_npu.ops.packing import Packing
from tests.checkpoints.families import converted, published, reference
from tests.checkpoints.test_families import norm_of_the_gradients
from tests.features.offload.test_activations import OFFLOADS, SWAP
from tests.harness import workload
from tests.harness.batches import packed_params
from tests.harness.job import Job
from tests.harness.watching import train
from tests.skips import needs_training
from tests.support import Calls
from tests.training import test_packing
from tests.training.runs import observe, under_each_script
from tests.training.scripts import SMALL, STYLES, data_flags
from tests.training.test_packing import chats, check, step_of_transformers  # noqa: F401

pytestmark = [needs_training, pytest.mark.releases(since="0.19", reason="has these layers")]
FAMILIES = ["deepseek_v32", "qwen3_next"]
each_family = pytest.mark.parametrize("family", FAMILIES)
LENGTH = 200
TOKENS = torch.randint(3, 313, (LENGTH,), generator=torch.Generator().manual_seed(0))
LAYOUTS = {
    "DP": "",
    "TP": "--tensor-model-parallel-size 2 --sequence-parallel --micro-batch-size 2",
    "CP": "--context-parallel-size 2 --micro-batch-size 2",
    "PP": "--pipeline-model-parallel-size 2 --recompute-granularity full "
    "--recompute-method uniform --recompute-num-layers 1",
    "EP": "--expert-model-parallel-size 2 --moe-grouped-gemm --moe-token-dispatcher-type alltoall",
    "deterministic": "--deterministic-mode --recompute-granularity selective",
}
SPARSE = (
    f"{STYLES['llama']} --multi-latent-attention --qk-layernorm --q-lora-rank 32 --kv-lora-rank 16 "
    "--qk-head-dim 16 --qk-pos-emb-head-dim 8 --v-head-dim 16 --experimental-attention-variant dsa "
    "--dsa-indexer-n-heads 16 --dsa-indexer-head-dim 16 --dsa-indexer-topk 8 "
    "--dsa-indexer-loss-coeff 0.1"
).replace("--group-query-attention --num-query-groups 2", "")
LINEAR = (
    f"{STYLES['llama']} --experimental-attention-variant gated_delta_net --linear-attention-freq 2 "
    "--linear-key-head-dim 8 --linear-value-head-dim 8 --linear-num-key-heads 2 "
    "--linear-num-value-heads 4"
)
from_scratch = pytest.mark.parametrize("model", [SPARSE, LINEAR], ids=["sparse", "linear"])


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    """One document, so that each sample is the same tokens."""
    prefix = tmp_path_factory.mktemp("data") / "text"
    builder = IndexedDatasetBuilder(f"{prefix}.bin")
    builder.add_document(TOKENS, [LENGTH])
    builder.finalize(f"{prefix}.idx")
    return f"--data-path {prefix} --seq-length {LENGTH} --max-position-embeddings {LENGTH}"


@functools.cache
def expected(family, lengths=(LENGTH,)):
    pairs = zip(TOKENS.split(lengths), TOKENS.roll(-1).split(lengths), strict=True)
    return step_of_transformers(published(family), [(x.tolist(), y.tolist()) for x, y in pairs])


def slow(*layouts):
    return pytest.mark.variations(*(f"{x}-{y}-ours" for x in FAMILIES for y in layouts))


@under_each_script
@pytest.mark.parametrize("layout", LAYOUTS)
@each_family
@slow("DP", "PP", "EP", "deterministic", "CP")
def test_a_step_on_two_ranks_is_transformers(pretrainers, text, family, layout, script):
    flags = f"{text} --load {published(family)} {LAYOUTS[layout]}"
    check(observe(pretrainers, flags, script=script), *expected(family))


@pytest.mark.parametrize("lengths", [(LENGTH,), (70, 3, 127)], ids=["whole", "packed"])
@each_family
def test_so_is_one_on_one_rank(model_parallel, family, lengths):
    model = load_model(StoredModel(converted(family)), torch.float32).requires_grad_()
    packing = {"packed_seq_params": packed_params(lengths)} if len(lengths) > 1 else {}
    labels = TOKENS.roll(-1)[None].cuda()
    loss = model(TOKENS[None].cuda(), None, None, labels=labels, **packing).mean()
    loss.backward()
    ours = loss.item(), norm_of_the_gradients(model)
    assert ours == pytest.approx(expected(family, lengths), rel=1e-5)


@under_each_script
@pytest.mark.parametrize("layout", ["DP", "TP", "CP", "PP"])
@each_family
@slow("DP", "TP", "PP")
def test_packed_conversations_stay_apart(pretrainers, chats, family, layout, script):  # noqa: F811
    flags = f"{chats} --load {published(family)} --pack {LAYOUTS[layout]}"
    check(observe(pretrainers, flags, script=script), *test_packing.expected(family))


def indexer_loss_in_fp64(model, ids, is_sparse):
    """The mean over the layers and the sum over the tokens, from Transformers' own modules."""
    from transformers.models.deepseek_v32.modeling_deepseek_v32 import apply_rotary_pos_emb

    calls, losses = [], []
    hooks = [
        layer.self_attn.register_forward_pre_hook(
            lambda *call: calls.append(call), with_kwargs=True
        )
        for layer in model.model.layers
    ]
    with torch.no_grad():
        model(torch.tensor([ids]))
    for hook in hooks:
        hook.remove()
    for attention, _, given in calls:
        x, indexer = given["hidden_states"], attention.indexer
        with torch.no_grad():
            latent = attention.q_a_layernorm(attention.q_a_proj(x))
            topk = indexer.index_topk
            indexer.index_topk = topk if is_sparse else len(ids)
            target = attention(**given | {"cache": None})[1][0].mean(0).double()
            indexer.index_topk = topk
        q = indexer.wq_b(latent).unflatten(-1, (indexer.n_heads, -1))
        k = indexer.k_norm(indexer.wk(x)).unsqueeze(2)
        cos, sin = given["position_embeddings"]
        turned = apply_rotary_pos_emb(q[..., :8], k[..., :8], cos, sin, unsqueeze_dim=2)
        q, k = (torch.cat([a, b[..., 8:]], -1)[0] for a, b in zip(turned, (q, k), strict=True))
        weights = indexer.weights_proj(x)[0].double() * q[0].numel() ** -0.5
        scores = ((q.double() @ k[:, 0].double().t()).relu() * weights[..., None]).sum(1)
        guess, is_seen = scores.masked_fill(target == 0, -torch.inf).log_softmax(-1), target > 0
        losses.append((target[is_seen] * (target[is_seen].log() - guess[is_seen])).sum())
    return torch.stack(losses).mean()


@pytest.mark.parametrize(
    ("layout", "is_sparse"), [("TP", True), ("CP", False), ("PP", True), ("DP", False)]
)
@pytest.mark.variations("PP-True", "DP-False")
def test_the_indexer_learns_by_its_formula(pretrainers, text, layout, is_sparse):
    model, weight = reference(published("deepseek_v32")).requires_grad_(), 30
    own = weight * indexer_loss_in_fp64(model, TOKENS.tolist(), is_sparse) / LENGTH
    loss = F.cross_entropy(model(TOKENS[None]).logits[0], TOKENS.roll(-1))
    (loss + own * model.config.num_hidden_layers).backward()
    assert norm_of_the_gradients(model) > 1.2 * expected("deepseek_v32")[1]

    flags = f"{text} --load {published('deepseek_v32')} {LAYOUTS[layout]}"
    flags += f" --dsa-indexer-loss-coeff {weight}" + " --dsa-indexer-use-sparse-loss" * is_sparse
    outcome = observe(pretrainers, flags)
    check(outcome, loss.item(), norm_of_the_gradients(model))
    assert outcome.logged("indexer loss") == pytest.approx([own.item()], rel=1e-4)


@pytest.mark.parametrize("layout", ["TP", "CP"])
@pytest.mark.variations("TP")
def test_padding_is_left_out_of_the_indexers_loss(pretrainers, chats, layout):  # noqa: F811
    flags = f"{chats} --load {published('deepseek_v32')} --dsa-indexer-loss-coeff 30"
    alone = f"--global-batch-size {len(test_packing.CHATS)} --micro-batch-size 10"
    unpacked, packed = (
        observe(pretrainers, f"{flags} {more}") for more in (alone, f"--pack {LAYOUTS[layout]}")
    )
    assert unpacked.grad_norms[0] > 1.2 * test_packing.expected("deepseek_v32")[1]
    assert packed.grad_norms == pytest.approx(unpacked.grad_norms, rel=1e-4)


@from_scratch
@pytest.mark.exhaustive
def test_it_resumes_exactly_with_a_prediction_layer_and_small_buckets(pretrainers, model, tmp_path):
    flags = f"{model} --bf16 --mtp-num-layers 1 --use-distributed-optimizer --ddp-bucket-size 100"
    flags += " --overlap-grad-reduce"
    overlapped = f"{flags} --overlap-param-gather"
    whole = train(pretrainers, f"{overlapped} --save {tmp_path} --save-interval 2")
    assert whole.steps[4][0] < whole.steps[1][0]
    train(pretrainers, f"{overlapped} --load {tmp_path} --ckpt-step 2").assert_ends_as(whole)
    train(pretrainers, flags).assert_ends_as(whole)


@pytest.mark.exhaustive
def test_layers_share_the_chosen_keys(pretrainers):
    counted = {"choices": "megatron_npu.ops.sparse_attention.select"}
    flags = f"{SPARSE} --num-layers 4 --dsa-indexer-topk-freq 2 --eval-iters 0"
    run = train(pretrainers, flags, counted)
    assert run.calls["choices"] == 4 * 2  # steps, and layers with an indexer
    assert run.steps[4][0] < run.steps[1][0]


@pytest.mark.parametrize(
    "kind",
    ["selective", "full --recompute-method uniform --recompute-num-layers 1"],
    ids=["selective", "full"],
)
@pytest.mark.variations("full")
def test_a_recomputed_layer_shares_the_keys_of_its_own_micro_batch(pretrainers, kind):
    flags = f"{SPARSE} --num-layers 4 --dsa-indexer-topk-freq 2 --dsa-indexer-skip-topk-offset 1"
    flags += " --pipeline-model-parallel-size 2 --global-batch-size 8 --train-iters 2"
    recomputed = train(pretrainers, f"{flags} --recompute-granularity {kind}")
    recomputed.assert_ends_as(train(pretrainers, flags), 1e-6)


@pytest.mark.npu
@pytest.mark.parametrize("model", [SPARSE, LINEAR], ids=["sparse", "linear"])
@pytest.mark.variations("linear")
def test_offloading_reaches_these_layers(pretrainers, model):
    flags = f"{model} --num-layers 3 --linear-attention-freq 9 --train-iters 2 --eval-iters 0"
    swapped = train(pretrainers, f"{flags} {SWAP}", OFFLOADS)
    assert swapped.calls["offloads"]
    swapped.assert_ends_as(train(pretrainers, flags))


@pytest.mark.npu
def test_at_the_published_widths_the_kernels_run():
    config = {"multi_latent_attention": True, "qk_layernorm": True, "q_lora_rank": 32}
    config |= {"qk_head_dim": 8, "v_head_dim": 8, "experimental_attention_variant": "dsa"}
    config |= {"dsa_indexer_n_heads": 8, "dsa_indexer_head_dim": 128, "dsa_indexer_topk": 1024}
    config |= {"dsa_indexer_loss_coeff": 1.0, "dsa_indexer_use_sparse_loss": True}
    job = Job(layers=1, heads=32, groups=32, dtype="bfloat16", global_batch=2, config=config)
    results = []
    for off in (None, ["sparse_attention"]):
        with workload.model_parallel(), Calls() as calls:
            results.append(workload.Trainer(job.but(config=config | {"disable_ops": off})).step(0))
        kernels = [name for name in calls.npu if "indexer" in name or "sparse" in name]
        assert len(kernels) == (0 if off else 4)
    assert results[0] == pytest.approx(results[1], rel=1e-2)


@pytest.mark.host
def test_a_call_has_no_more_queries_or_sequences_than_the_kernels_take():
    packing = Packing((40_000,), (40_000,), (*[10] * 1000, 30_000))
    calls = sparse_attention._calls(sparse_attention.Batch(packing, ()), 1, 0, 1, 0)
    assert sum(sum(call.query_lengths) for call in calls) == 40_000
    assert max(max(call.query_lengths) for call in calls) == 8192
    assert max(len(call.query_lengths) for call in calls) == 256


@pytest.mark.host
@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (f"{SPARSE} --lora-target-modules linear_kv_up_proj", "no LoRA on linear_kv_up_proj"),
        (f"{SPARSE} --dsa-indexer-head-dim 24 --sliding-window 4", "of two.*sliding_window off"),
        (f"{LINEAR} --tokenizer-padding-side left", "padding on the right"),
        (f"{LINEAR} --lora-target-modules in_proj", "no LoRA on in_proj"),
        (f"{SPARSE} --softmax-type learnable", "softmax_type=vanilla"),
        (SPARSE.replace("--q-lora-rank 32", ""), "a q_lora_rank"),
        (LINEAR.replace("--swiglu", ""), "needs swiglu"),
    ],
    ids=["absorbed LoRA", "two at once", "left padding", "fused LoRA", "sinks", "rank", "GELU"],
)
def test_what_they_cannot_do_is_refused(pretrainers, flags, message):
    assert re.search(message, observe(pretrainers, f"{data_flags()} {flags}", SMALL).error)
