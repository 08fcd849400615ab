"""What the hosts rely on in our layers, and what they replace in Megatron. No host is installed."""

import pytest
import torch
from megatron.core import parallel_state
from megatron.core.extensions import transformer_engine as te
from megatron.core.fusions import fused_bias_swiglu
from megatron.core.models.common.embeddings import rope_utils
from megatron.core.transformer.moe import token_dispatcher
from torch import nn

from megatron_npu import compat
from megatron_npu.errors import UnsupportedError
from tests.harness import workload
from tests.harness.batches import model_inputs
from tests.harness.job import Job
from tests.support import assert_close

MOE = {"num_moe_experts": 4, "moe_router_topk": 2, "moe_ffn_hidden_size": 32}
GROUPED = {"moe_grouped_gemm": True, "moe_token_dispatcher_type": "alltoall"}
EXPERTS = Job(layers=1, moe=MOE, config=GROUPED)


def losses(job, model):
    return model(**model_inputs(job, job.tokens(0)[:2].cuda()))


def test_a_host_finds_the_row_parallel_layers_as_te_linears(model_parallel):
    model = workload.make_model(Job(layers=1))
    found = {name for name, module in model.named_modules() if isinstance(module, te.TELinear)}
    assert {name.rpartition(".")[2] for name in found} == {"linear_proj", "linear_fc2"}
    assert issubclass(te.TEColumnParallelLinear, te.TELinear)


def replica_of_a_te_linear():
    job = Job(tp=2)
    with workload.layout(job):
        config = workload.make_config(job)
        settings = {"init_method": config.init_method, "bias": False, "skip_bias_add": False}
        layer = te.TELinear(8, 4, parallel_mode="duplicated", config=config, **settings)
        shard = layer.sharded_state_dict("a.", (), workload.checkpoint_metadata())["a.weight"]
        return shard.replica_id[1], parallel_state.get_tensor_model_parallel_rank()


def test_an_adapters_whole_factor_is_saved_by_one_tensor_rank(ranks):
    assert ranks(2).call_all(replica_of_a_te_linear) == [(0, 0), (1, 1)]


def test_the_grouped_layers_have_tes_checkpoint_method(model_parallel):
    layer = workload.make_model(EXPERTS).decoder.layers[0].mlp.experts.linear_fc2
    shards = layer._sharded_state_dict_grouped(None, "fc2.", (), workload.checkpoint_metadata())
    for expert in range(4):
        shard = shards[f"fc2.weight{expert}"]
        assert (shard.key, shard.global_offset[0]) == ("fc2.weight", expert)
        assert torch.equal(shard.data, getattr(layer, f"weight{expert}"))


def test_a_gated_weights_merge_keeps_the_name_that_ms_swift_looks_for(model_parallel):
    module = workload.make_model(Job(layers=1)).decoder.layers[0].mlp
    shards = module.sharded_state_dict(metadata=workload.checkpoint_metadata())
    assert hasattr(shards["linear_fc1.weight"].merge_fn, "__qualname__")


class OneByOne(nn.Module):
    """A host's wrapper, which pairs each expert's rows with that expert's weight by itself."""

    def __init__(self, base):
        super().__init__()
        self.base = base

    def forward(self, x, counts):
        parts = x.split([int(count) for count in counts])
        weights = (getattr(self.base, f"weight{index}") for index in range(len(parts)))
        return torch.cat([part @ w.t() for part, w in zip(parts, weights, strict=True)]), None


def test_a_host_that_wraps_the_experts_gets_plain_counts_in_plain_order(model_parallel):
    model = workload.make_model(EXPERTS)
    expected = losses(EXPERTS, model)
    experts = model.decoder.layers[0].mlp.experts
    experts.linear_fc1 = OneByOne(experts.linear_fc1)
    assert_close(losses(EXPERTS, model), expected)


def test_a_replaced_packed_rope_gets_its_own_angles(model_parallel, monkeypatch):
    def by_rows(t, cu_seqlens, freqs, *args, **kwargs):
        return t * freqs.squeeze(1)

    monkeypatch.setattr(rope_utils, "_apply_rotary_pos_emb_thd", by_rows)
    config = workload.make_config(Job())
    x, angles = torch.randn(8, 2, 16).cuda(), torch.randn(8, 1, 1, 16).cuda()
    ends = torch.tensor([0, 4, 8], dtype=torch.int32).cuda()
    assert_close(rope_utils.apply_rotary_pos_emb(x, angles, config, ends), x * angles.squeeze(1))


def test_a_replaced_function_switches_its_fused_operator_off(monkeypatch, notices):
    monkeypatch.setattr(fused_bias_swiglu, "swiglu", lambda y: y)
    assert "swiglu" in workload.make_config(Job()).disable_ops
    assert any(f"{__name__} has replaced Megatron's swiglu" in line for line in notices())


def test_a_replaced_part_of_the_dispatcher_is_refused(monkeypatch):
    monkeypatch.setattr(token_dispatcher, "permute", lambda *args, **kwargs: None)
    with pytest.raises(UnsupportedError, match="has replaced Megatron's permute"):
        workload.make_config(EXPERTS)


@pytest.mark.releases(since="0.13", reason="has this setting")
def test_tes_fused_loss_becomes_ours_with_a_notice(notices):
    asked = {"cross_entropy_loss_fusion": True, "cross_entropy_fusion_impl": "te"}
    assert workload.make_config(Job(config=asked)).cross_entropy_fusion_impl == "native"
    assert any("cross_entropy_fusion_impl" in line for line in notices())


def test_a_rope_that_is_replaced_for_one_call_is_honoured(model_parallel, monkeypatch):
    config = workload.make_config(Job(config={"multi_latent_attention": True}))
    monkeypatch.setattr(rope_utils, "_apply_rotary_pos_emb_bshd", lambda t, *args, **kwargs: -t)
    x, angles = torch.randn(8, 1, 2, 16).cuda(), torch.randn(8, 1, 1, 16).cuda()
    assert_close(rope_utils.apply_rotary_pos_emb(x, angles, config), -x)


def test_another_split_among_context_parallel_ranks_is_refused(model_parallel):
    config = workload.make_config(Job())
    config.cp_partition_mode = "contiguous"
    with pytest.raises(UnsupportedError, match="cp_partition_mode=contiguous: use zigzag"):
        workload.make_model(Job(), config)


def marks_of_a_hosts_grouped_layer():
    job = EXPERTS.but(tp=2, config=GROUPED | {"expert_tensor_parallel_size": 1})
    with workload.layout(job):
        config = workload.make_config(job.but(config=job.config | {"sequence_parallel": True}))
        settings = {"init_method": config.init_method, "bias": False, "skip_bias_add": False}
        weight = te.TEColumnParallelGroupedLinear(4, 8, 4, config=config, **settings).weight0
        return weight.allreduce, weight.sequence_parallel


def test_a_hosts_adapters_on_experts_are_reduced_as_the_experts_are(ranks):
    assert ranks(2).call(marks_of_a_hosts_grouped_layer) == (False, False)


def test_a_replayed_route_that_repeats_an_expert_counts_once(model_parallel):
    """Which is all that verl replaces the dispatcher's `preprocess` for."""
    dispatcher = workload.make_model(EXPERTS).decoder.layers[0].mlp.token_dispatcher
    x, probs = torch.randn(3, 1, 64).cuda(), torch.eye(4)[[2, 0, 3]].cuda()
    if compat.DISPATCHES_IN_ONE_CALL:
        rows, _, weights = dispatcher.token_permutation(x, probs, probs > 0)
        output, _ = dispatcher.token_unpermutation(rows * weights[:, None])
    else:
        sent = dispatcher.token_dispatch(*dispatcher.dispatch_preprocess(x, probs > 0, probs))
        rows, _, weights = dispatcher.dispatch_postprocess(*sent)
        returned = dispatcher.token_combine(dispatcher.combine_preprocess(rows * weights[:, None]))
        output = dispatcher.combine_postprocess(returned)
    assert_close(output, x)
