"""MindSpeed's flags that change the maths or the layout, each against what it should compute."""

import pytest
import torch

from tests.checkpoints import families
from tests.checkpoints.families import published
from tests.harness import workload
from tests.harness.job import Job
from tests.harness.watching import train
from tests.settings.test_mindspeed_flags import SPEC
from tests.skips import needs_training, release_in
from tests.support import assert_close
from tests.training.runs import RUN, observe
from tests.training.scripts import STYLES
from tests.training.test_packing import (  # noqa: F401
    CHATS,
    chats,
    check,
    documents,
    expected,
    samples_of,
    step_of_transformers,
)

MOE = "--num-experts 4 --moe-grouped-gemm --moe-token-dispatcher-type alltoall --bf16"
# The tiny models of tests.checkpoints.families, as MindSpeed's scripts would describe them.
SHAPE = (
    "--num-layers 2 --hidden-size 64 --ffn-hidden-size 96 --num-attention-heads 4 --kv-channels 32 "
    "--group-query-attention --num-query-groups 2 --max-position-embeddings 128 --rotary-base 300 "
    "--norm-epsilon 0.03 --normalization RMSNorm --position-embedding-type rope --add-qkv-bias "
    "--disable-bias-linear --attention-dropout 0 --hidden-dropout 0 "
    "--tokenizer-type PretrainedFromHF"
)
DESCRIPTIONS = {
    "glm": "--swiglu --untie-embeddings-and-output-weights --use-glm-rope --rotary-percent 0.5",
    "gemma2": f"{SPEC}gemma2_spec layer_spec --geglu --gelu-tanh --post-norm --add-dense-bias "
    "--skip-bias-add --add-rmsnorm-offset --input-embeds-norm --interleave-sliding-window 7 "
    "--query-pre-attn-scalar 20 --attn-logit-softcapping 3 --output-logit-softcapping 2",
}


def test_fix_router_gives_the_experts_the_tokens_in_turn(model_parallel):
    def route(**config):
        job = Job(layers=1, moe={"num_moe_experts": 5, "moe_router_topk": 2}, config=config)
        router = workload.make_model(job).decoder.layers[0].mlp.router
        router.weight.data.copy_(torch.linspace(-1, 1, 5 * 64).view(5, 64).cos())
        return router(x)

    x = torch.randn(10, 1, 64).cuda()
    (probs, _), (fixed, routing_map) = route(), route(fix_router=True)
    assert routing_map.sum(0).tolist() == [4] * 5
    for token, (ours, theirs) in enumerate(zip(fixed, probs, strict=True)):
        assert_close(ours.roll(-2 * token)[:2], theirs.topk(2).values)
    assert fixed.requires_grad


@needs_training
@pytest.mark.parametrize("mask_type", ["causal", "general"])
@pytest.mark.variations("general")
def test_either_mask_type_keeps_fixed_pieces_apart(pretrainers, documents, mask_type):  # noqa: F811
    flags = f"{documents[0]} --load {published('llama')} --fix-sub-seq-length 12"
    flags += f" --context-parallel-size 2 --attention-mask-type {mask_type}"
    sides = zip(*documents[1], strict=True)
    tokens, labels = (torch.cat([*map(torch.tensor, side)]).split(12) for side in sides)
    pieces = [(x.tolist(), y.tolist()) for x, y in zip(tokens, labels, strict=True)]
    check(observe(pretrainers, flags), *step_of_transformers(published("llama"), pieces))


@needs_training
@pytest.mark.host
def test_pieces_longer_than_a_sample_leave_its_documents_apart(pretrainers, documents):  # noqa: F811
    flags = f"{documents[0]} --load {published('llama')} --fix-sub-seq-length 9999"
    check(observe(pretrainers, flags), *step_of_transformers(published("llama"), documents[1]))


@needs_training
@families.each(DESCRIPTIONS, quick=["glm"])
def test_mindspeeds_description_of_a_model_is_that_model(pretrainers, chats, family):  # noqa: F811
    folder = published(family)
    flags = f"{chats} {SHAPE} {DESCRIPTIONS[family]} --tokenizer-name-or-path {folder} --pack"
    check(observe(pretrainers, f"{flags} --load {folder}"), *expected(family))


@needs_training
@pytest.mark.host
def test_without_shuffling_a_step_has_the_first_conversations(pretrainers, chats):  # noqa: F811
    outcome = observe(pretrainers, f"{chats} --load {published('llama')} --no-shuffle")
    check(outcome, *step_of_transformers(published("llama"), samples_of(CHATS[:4])))


def group_sizes(flags):
    from megatron.core import parallel_state
    from megatron.training import training

    from tests.harness.pretraining import printed_and_weights

    step, sizes = training.train_step, {}

    def spy(*args, **kwargs):
        levels = parallel_state.get_hierarchical_context_parallel_groups(False) or ()
        sizes["experts"] = parallel_state.get_expert_model_parallel_world_size()
        sizes["expert tensor"] = parallel_state.get_expert_tensor_parallel_world_size()
        sizes["levels"] = [group.size() for group in levels]
        return step(*args, **kwargs)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(training, "train_step", spy)
        printed_and_weights(flags, small=RUN)
    return sizes


@needs_training
@pytest.mark.host
@pytest.mark.parametrize(
    ("flags", "sizes"),
    [
        (
            "--tensor-model-parallel-size 2 --sequence-parallel --moe-tp-extend-ep",
            {"experts": 2, "expert tensor": 1, "levels": []},
        ),
        (
            "--context-parallel-size 2 --context-parallel-algo hybrid_cp_algo "
            "--ulysses-degree-in-cp 2",
            {"experts": 1, "expert tensor": 1, "levels": [2, 1]},
        ),
    ],
    ids=["experts", "Ulysses"],
)
def test_a_flag_of_the_layout_changes_no_result(pretrainers, chats, flags, sizes):  # noqa: F811
    flags += f" {chats} --load {published('qwen3_moe')} --pack"
    assert pretrainers.call(group_sizes, flags) == sizes
    check(observe(pretrainers, flags), *expected("qwen3_moe"))


@needs_training
@pytest.mark.exhaustive
def test_a_ulysses_degree_below_the_ranks_leaves_a_ring(four_pretrainers, chats):  # noqa: F811
    flags = "--context-parallel-size 4 --context-parallel-algo hybrid_cp_algo"
    flags += f" --ulysses-degree-in-cp 2 {chats} --load {published('qwen3_moe')} --pack"
    assert four_pretrainers.call(group_sizes, flags)["levels"] == [2, 2]
    check(observe(four_pretrainers, flags), *expected("qwen3_moe"))


@needs_training
@pytest.mark.exhaustive
@pytest.mark.parametrize("optimizer", ["", "--reuse-fp32-param", "--swap-optimizer"])
def test_norms_in_fp32_keep_small_updates_and_resume(pretrainers, tmp_path, optimizer):
    flags = f"--bf16 --use-distributed-optimizer --init-norm-weight-in-fp32 --lr 1e-4 {optimizer}"
    whole = train(pretrainers, f"{flags} --save {tmp_path} --save-interval 2")
    train(pretrainers, f"{flags} --load {tmp_path} --ckpt-step 2").assert_ends_as(whole)
    gains = torch.frombuffer(bytearray(whole.weights[0][-2]), dtype=torch.float32)
    assert 0 < (gains - 1).abs().max() < 2**-9  # which bf16 would round away


def test_only_the_norms_stay_in_fp32(model_parallel):
    job = Job(layers=1, dtype="bfloat16", config={"init_norm_weight_in_fp32": True})
    trainer = workload.Trainer(job)
    for name, parameter in trainer.models[0].named_parameters():
        assert (parameter.dtype == torch.float32) == ("norm" in name)
    gain = trainer.models[0].decoder.final_layernorm.weight
    trainer.step(0)
    assert 0 < (gain - 1).abs().max() < 2**-9


@needs_training
@pytest.mark.host
def test_local_layers_get_grouped_experts_unless_a_run_began_without(pretrainers, tmp_path):
    counted = {"grouped": "megatron_npu.layers.grouped_linear.grouped_linear"}
    if release_in(before="0.17"):
        counted = {"grouped": "megatron.core.transformer.moe.experts.GroupedMLP.forward"}
    flags = f"{STYLES['llama']} {MOE} --transformer-impl local --ckpt-format torch"
    assert train(pretrainers, f"{flags} --train-iters 1", counted).calls["grouped"]
    if release_in(since="0.17"):  # as an earlier release of ours has saved it
        ungrouped = flags.replace("--moe-grouped-gemm", "")
        whole = train(pretrainers, f"{ungrouped} --save {tmp_path} --save-interval 2")
        train(pretrainers, f"{flags} --load {tmp_path} --ckpt-step 2").assert_ends_as(whole)
