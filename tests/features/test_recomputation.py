"""`recompute_norm` and `recompute_activation_function` keep less, and change no result."""

import pytest
import torch

from benchmarks.kept import kept_by_a_layer
from megatron_npu.errors import OptionError
from tests.core.transformer.moe.layers import GROUPED, sparse
from tests.harness import workload
from tests.harness.job import Job
from tests.support import Calls

pytestmark = pytest.mark.each_backend

NORM, ACTIVATION = {"recompute_norm": True}, {"recompute_activation_function": True}
BOTH = NORM | ACTIVATION
SP = {"sequence_parallel": True}
MLA = {"multi_latent_attention": True, "qk_layernorm": True, "q_lora_rank": 32, "kv_lora_rank": 32}
MLA |= {"qk_head_dim": 16, "qk_pos_emb_head_dim": 8, "v_head_dim": 16, "rope_type": "rope"}
FULL = {"recompute_granularity": "full", "recompute_method": "block", "recompute_num_layers": 1}
SHARED = {"moe_shared_expert_intermediate_size": 32}
AUTOCAST = {"enable_autocast": True, "autocast_dtype": torch.bfloat16}
AUTOCAST |= {"activation_func": lambda x: x.relu().pow(2), "bias_activation_fusion": False}
JOBS = {
    "llama": Job(dtype="bfloat16", config={"gradient_accumulation_fusion": True}),
    "gpt2 with dropout": Job("gpt2", dropout=0.1),
    "local": Job(impl="local", config={"qk_layernorm": True}),
    "biases": Job(config={"add_bias_linear": True}),
    "level 0": Job(config={"optimization_level": 0}),
    "packed": Job(documents=(20, 12), packed=True, micro_batch=1),
    "grouped experts": sparse(4, **SHARED).but(config=GROUPED),
    "sequential experts": sparse(4),
    "MLA": Job(groups=4, config=MLA),
    "post-norms": Job(config={"post_norm": True, "layernorm_zero_centered_gamma": True}),
    "LoRA": Job(config={"lora_target_modules": ["linear_qkv", "linear_fc1", "linear_fc2"]}),
    "autocast": Job("gpt2", dtype="bfloat16", config=AUTOCAST),
    "beside whole layers": Job(config=FULL),
}
ON_TWO_RANKS = {
    "TP": Job(tp=2, config=SP),
    "MC2": Job(
        tp=2, dtype="bfloat16", hidden=512, ffn=512, layers=1, config=SP | {"use_mc2": True}
    ),
    "interleaved": Job(pp=2, vpp=2, layers=4),
    "FSDP": Job(fsdp=True),
    "EP": sparse(4).but(config=GROUPED | {"expert_model_parallel_size": 2}),
}


def results_and_gemms(job):
    with Calls() as calls:
        history = workload.train(job.but(steps=2))
    gemms = sum(count for name, count in calls.counts.items() if "mm" in name or "matmul" in name)
    return (history["loss"], history["grad_norm"]), gemms, calls.counts.total()


def assert_only_recomputes(job):
    *plain, plain_calls = results_and_gemms(job)
    *ours, calls = results_and_gemms(job.but(config=job.config | BOTH))
    assert ours == plain
    assert calls > plain_calls


@pytest.mark.parametrize("name", JOBS)
@pytest.mark.oldest
@pytest.mark.variations(
    "biases",
    "level 0",
    "post-norms",
    "autocast",
    "sequential experts",
    "local",
    "beside whole layers",
)
def test_training_is_the_same_bit_for_bit_with_the_same_gemms(name):
    assert_only_recomputes(JOBS[name])


@pytest.mark.parametrize("name", ON_TWO_RANKS)
@pytest.mark.variations("FSDP", "MC2", "EP")
def test_on_two_ranks(ranks, name):
    ranks(2).call(assert_only_recomputes, ON_TWO_RANKS[name])


def saved_by(job, config, number=1):
    """The values for each token that a layer keeps no more."""
    before, after = (kept_by_a_layer(job.but(config=job.config | c), number) for c in ({}, config))
    return (before - after) / getattr(torch, job.dtype).itemsize


@pytest.mark.parametrize("name", ["llama", "local", "biases", "gpt2 with dropout"])
@pytest.mark.oldest
def test_each_drops_its_outputs(name):
    job = JOBS[name]
    assert saved_by(job, NORM) == 2 * job.hidden
    assert saved_by(job, ACTIVATION) == job.ffn


def test_the_experts_drop_theirs():
    job = JOBS["grouped experts"]
    assert saved_by(job, ACTIVATION) == job.moe["moe_router_topk"] * job.ffn + 32


def test_a_count_of_layers_starts_after_those_that_are_recomputed_whole():
    job, one = Job(layers=3), NORM | {"recompute_norm_num_layers": 1}
    assert [saved_by(job, one, number) for number in (1, 2)] == [128, 0]
    assert [saved_by(job.but(config=FULL), one, number) for number in (2, 3)] == [128, 0]


def test_a_count_without_its_switch_is_refused():
    with pytest.raises(OptionError, match="recompute_norm_num_layers needs recompute_norm"):
        workload.make_config(Job(config={"recompute_norm_num_layers": 1}))
