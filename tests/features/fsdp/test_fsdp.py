"""FSDP2 and FSDP1 through megatron.core, against one unsharded rank of stock Megatron."""

import os
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import yaml
from megatron.core import distributed

from megatron_npu.errors import OptionError, UnsupportedError
from megatron_npu.ops import flat
from tests.harness import workload
from tests.harness.job import Job
from tests.support import ON_NPU, Calls, assert_trains_like

LAYER = "megatron.core.transformer.transformer_layer.TransformerLayer"
FP32 = {"param_dtype": "fp32"}


def with_yaml(job, folder, **keys):
    (folder / "fsdp2.yaml").write_text(yaml.safe_dump(keys))
    return job.but(fsdp=True, config=job.config | {"fsdp2_config_path": str(folder / "fsdp2.yaml")})


FILES = {
    "empty": {},
    "by class": {"sub_modules_to_wrap": [LAYER], "sharding_size": "auto"},
    "by path": {
        "sub_modules_to_wrap": ["decoder.layers.{*}", "decoder.layers.{*}.mlp", "output_layer"],
        "reshard_after_forward": False,
        "num_to_forward_prefetch": 1,
        "num_to_backward_prefetch": 1,
    },
    "ignored": {"ignored_modules": ["embedding", "decoder.final_layernorm"]},
    "offloaded": {"offload_to_cpu": True, "recompute_modules": [LAYER]},
    "replicated": {"sharding_size": 1},
}
CASES = {
    "no file": Job(fsdp=True),
    "tied": Job(fsdp=True, style="gpt2", impl="local"),
    "context": Job(fsdp=True, cp=2),
    "tensor": Job(fsdp=True, tp=2, style="gpt2"),
    "experts": Job(fsdp=True, moe={"num_moe_experts": 4}, config={"moe_grouped_gemm": True}),
    "bf16": Job(fsdp=True, dtype="bfloat16"),
    "frozen": Job(fsdp=True, frozen="mlp", config={"gradient_accumulation_fusion": True}),
    "fsdp1": Job(fsdp=True, config={"use_fsdp1": FP32}),
    "fsdp1 tied": Job(
        fsdp=True, style="gpt2", config={"use_fsdp1": FP32 | {"forward_prefetch": True}}
    ),
    "fsdp1 bf16": Job(fsdp=True, dtype="bfloat16", config={"use_fsdp1": True}),
    **{
        f"fsdp1 {name}": Job(fsdp=True, config={"use_fsdp1": FP32 | {"sharding_strategy": name}})
        for name in ("sdp", "no", "hybrid", "hybrid_zero2")
    },
}


@pytest.mark.parametrize("case", CASES)
@pytest.mark.variations(
    "fsdp1 tied", "fsdp1 bf16", "fsdp1 no", "frozen", "fsdp1 hybrid_zero2", "fsdp1 sdp"
)
def test_two_ranks_train_as_one_unsharded_rank(ranks, oracle, case):
    job, expected = oracle(CASES[case])
    assert_trains_like(ranks(2).call(workload.train, job), expected, job.dtype)


@pytest.mark.parametrize("case", FILES)
@pytest.mark.variations("empty", "by path", "replicated")
def test_the_files_keys_leave_the_maths_alone(ranks, oracle, tmp_path, case):
    job, expected = oracle(with_yaml(Job(), tmp_path, **FILES[case]))
    assert_trains_like(ranks(2).call(workload.train, job), expected)


def observe(job):
    """What a rank holds after a step, and what it ran."""
    with workload.layout(job):
        trainer, seen = workload.Trainer(job), []
        model = trainer.models[0]
        model.decoder.layers[0].self_attention.register_forward_pre_hook(
            lambda _, args, kwargs: seen.append((args[0].dtype, kwargs["rotary_pos_emb"].dtype)),
            with_kwargs=True,
        )
        with Calls() as calls:
            trainer.step(0)
        params, adam = dict(model.named_parameters()), trainer.optimizer.optimizer
        moments = [state["exp_avg"] for state in adam.state.values()]
        return {
            "shapes": {name: tuple(flat.local(p).shape) for name, p in params.items()},
            "elements": [
                sum(flat.local(t).numel() for t in ts) for ts in (params.values(), moments)
            ],
            "devices": {flat.local(t).device.type for t in (*params.values(), *moments)},
            "forwards": seen,
            "kernels": calls.npu,
            "gathers": calls.counts["c10d::_allgather_base_"],
        }


def test_a_2_by_2_mesh(ranks, oracle, tmp_path):
    job, expected = oracle(with_yaml(Job(), tmp_path, sharding_size=2))
    assert_trains_like(ranks(4).call(workload.train, job), expected)
    assert ranks(4).call(observe, job)["shapes"]["output_layer.weight"] == (128, 64)
    job = with_yaml(job, tmp_path, reshard_after_forward=2)
    assert_trains_like(ranks(4).call(workload.train, job), expected)


@pytest.mark.parametrize("config", [{}, {"use_fsdp1": True}], ids=["fsdp2", "fsdp1"])
def test_each_rank_holds_half_and_runs_the_fused_kernels(ranks, config):
    job = Job(dtype="bfloat16", config=config)
    whole = ranks(2).call(observe, job.but(config={}))
    halves = ranks(2).call_all(observe, job.but(fsdp=True))
    for half in halves:
        assert half["elements"] == pytest.approx([n / 2 for n in whole["elements"]], rel=0.01)
        assert half["kernels"] == whole["kernels"]
        assert ("npu_fusion_attention" in half["kernels"]) == ON_NPU


def test_the_files_keys_take_effect(ranks, tmp_path):
    def seen(**keys):
        return ranks(2).call(observe, with_yaml(Job(global_batch=4), tmp_path, **keys))

    plain = seen()
    assert plain["forwards"] == [(torch.float32, torch.float32)]
    assert seen(reshard_after_forward=False)["gathers"] < plain["gathers"]
    assert seen(sub_modules_to_wrap=["decoder"])["gathers"] < plain["gathers"]
    assert len(seen(recompute_modules=LAYER)["forwards"]) == 2
    assert seen(offload_to_cpu=True, pin_memory=False)["devices"] == {"cpu"}
    mixed = seen(param_dtype="bf16", reduce_dtype="bf16", ignored_modules=["embedding"])
    assert mixed["forwards"] == [(torch.bfloat16, torch.float32)]  # the angles are not rounded
    assert mixed["shapes"]["embedding.word_embeddings.weight"] == (256, 64)
    assert mixed["shapes"]["output_layer.weight"] == (128, 64)


def gathers_before_the_first_layer(job):
    """Also the dtype that the embedding hands on."""
    with workload.layout(job), Calls() as calls:
        trainer, seen = workload.Trainer(job), []
        model = trainer.models[0]
        model.embedding.register_forward_hook(lambda module, x, y: seen.append(y.dtype))
        model.decoder.layers[0].self_attention.register_forward_pre_hook(
            lambda *call: seen.append(calls.counts["c10d::_allgather_base_"])
        )
        with torch.no_grad():
            trainer.wrapped[0](**workload.model_inputs(job, job.tokens(0).cuda()))
    return seen


def test_prefetching_and_the_output_dtype(ranks, tmp_path):
    def seen(**keys):
        return ranks(2).call(gathers_before_the_first_layer, with_yaml(Job(), tmp_path, **keys))

    assert seen(param_dtype="bf16") == [torch.bfloat16, 3]  # the root, the embedding, the layer
    dtypes = {"param_dtype": "bf16", "output_dtype": "fp32"}
    assert seen(num_to_forward_prefetch=1, **dtypes) == [torch.float32, 4]


def collectives_and_inputs(job):
    """The dtypes of the gradients and of a layer's input, and the all-gathers before backward."""
    reduced, seen = set(), {}

    class Reductions(Calls):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if op._schema.name == "c10d::_reduce_scatter_base_":
                reduced.add(args[1].dtype)
            return super().__torch_dispatch__(op, types, args, kwargs)

    with workload.layout(job), Reductions() as calls:
        trainer = workload.Trainer(job)
        layers = trainer.models[0].decoder.layers

        def note_gathers(*call):
            seen["gathers"] = calls.counts["c10d::_allgather_base_"]

        def note_input(module, args):  # and cast it, as the layer's weights are in bf16
            seen["input"] = args[0].dtype
            return args[0].bfloat16(), *args[1:]

        layers[0].self_attention.linear_qkv.register_forward_pre_hook(note_input)
        layers[-1].mlp.linear_fc2.register_full_backward_pre_hook(note_gathers)
        trainer.step(0)
    return seen | {"reduced": reduced}


def test_the_reduce_dtype_the_casting_of_inputs_and_backward_prefetch(ranks, tmp_path):
    def seen(**keys):
        job = Job(layers=3, global_batch=4)
        keys |= {"param_dtype": "bf16", "ignored_modules": ["embedding"]}
        return ranks(2).call(collectives_and_inputs, with_yaml(job, tmp_path, **keys))

    plain = seen()
    assert (plain["reduced"], plain["input"]) == ({torch.float32}, torch.bfloat16)
    other = seen(reduce_dtype="bf16", cast_forward_inputs=False, num_to_backward_prefetch=2)
    assert (other["reduced"], other["input"]) == ({torch.bfloat16}, torch.float32)
    assert other["gathers"] == plain["gathers"] + 1


def on_nodes_of_two(function, job):
    with mock.patch.dict(os.environ, LOCAL_WORLD_SIZE="2"):
        return function(job)


def test_fsdp1s_hybrid_sharding_over_two_replicas(ranks, oracle):
    job, expected = oracle(
        Job(fsdp=True, config={"use_fsdp1": FP32 | {"sharding_strategy": "hybrid"}})
    )
    assert_trains_like(ranks(4).call(on_nodes_of_two, workload.train, job), expected)
    whole = observe(job.but(fsdp=False, config={}))["elements"]
    halves = ranks(4).call(on_nodes_of_two, observe, job)["elements"]
    assert halves == pytest.approx([count / 2 for count in whole], rel=0.01)


def test_tensor_and_sequence_parallelism_on_two_shards(ranks, oracle):
    job, expected = oracle(Job(fsdp=True, tp=2, config={"sequence_parallel": True}))
    assert_trains_like(ranks(4).call(workload.train, job), expected)
    assert ranks(4).call(observe, job)["shapes"]["output_layer.weight"] == (64, 64)


def test_recomputed_modules_draw_the_same_dropout(ranks, tmp_path):
    job = Job(dropout=0.2, fsdp=True)
    plain = ranks(2).call(workload.train, job)
    recomputed = ranks(2).call(workload.train, with_yaml(job, tmp_path, recompute_modules=[LAYER]))
    assert_trains_like(recomputed, plain)


def per_token_gradient_norm(job):
    """Sample i has its first 3i + 1 tokens counted."""

    def forward_step(job, batches, model):
        tokens = next(batches)
        every = job.tokens(0)
        counts = torch.tensor([3 * every.tolist().index(row) + 1 for row in tokens.tolist()])
        mask = (torch.arange(job.length) < counts[:, None]).cuda()
        losses = model(**workload.model_inputs(job, tokens.cuda()))
        return losses, lambda x: ((x * mask).sum(), mask.sum().int(), {"loss": x.detach().mean()})

    with mock.patch.object(workload, "forward_step", forward_step):
        return workload.train(job)["grad_norm"][0]


@pytest.mark.parametrize("config", [{}, {"use_fsdp1": FP32}], ids=["fsdp2", "fsdp1"])
def test_scale_grad_gives_the_mean_over_all_tokens(ranks, oracle, config):
    per_token = {"calculate_per_token_loss": True}
    job, _ = oracle(Job(steps=1, config=per_token))
    expected = per_token_gradient_norm(job)
    job = job.but(fsdp=True, config=per_token | config)
    assert ranks(2).call(per_token_gradient_norm, job) == pytest.approx(expected, rel=1e-4)
    unscaled = ranks(2).call(
        per_token_gradient_norm, job.but(config=job.config | {"scale_grad": False})
    )
    assert unscaled == pytest.approx(expected * sum(3 * i + 1 for i in range(8)) / 2, rel=1e-4)


class Listed(torch.nn.Module):
    """As MindSpeed-MM's models say what to shard."""

    def __init__(self, config):
        super().__init__()
        self.config, self.first = config, torch.nn.Linear(8, 8)
        self.blocks = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Linear(8, 8))

    def forward(self, x):
        return self.blocks(self.first(x))

    def get_fsdp_wrap_module_list(self):
        return [("blocks", list(self.blocks))]


class SelfSharding(Listed):
    def fully_shard(self, process_group, fsdp2_config_path):
        from torch.distributed.fsdp import fully_shard

        from megatron_npu.features.fsdp.mesh import device_mesh

        assert fsdp2_config_path == "the model reads this itself"
        fully_shard(self.blocks, mesh=device_mesh(process_group))
        return True


def unlisted_gradient(kind, options):
    with workload.model_parallel():
        model, x = kind(workload.make_config(Job(config=options))).cuda(), torch.eye(8).cuda()
        (wanted,) = torch.autograd.grad(model(x[:2]).sum() / 2, model.first.weight)
        ddp = distributed.DistributedDataParallelConfig(
            fsdp2_config_path="the model reads this itself"
        )
        wrapped = distributed.TorchFullyShardedDataParallel(model.config, ddp, model)
        wrapped(x[dist.get_rank()][None]).sum().backward()
        wrapped.finish_grad_sync()
        torch.testing.assert_close(model.first.weight.grad.cpu(), wanted.cpu())
        return sum(flat.local(p).numel() for p in model.blocks.parameters())


@pytest.mark.parametrize(("kind", "options"), [(Listed, {"use_fsdp1": FP32}), (SelfSharding, {})])
def test_a_model_chooses_its_shards_and_the_rest_is_synchronised(ranks, kind, options):
    assert ranks(2).call_all(unlisted_gradient, kind, options) == [72, 72]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"shardin_size": 1}, "unknown key 'shardin_size'. Did you mean sharding_size"),
        ({"sharding_size": 3}, "sharding_size is 3, which does not divide"),
        ({"sharding_size": "many"}, "sharding_size must be a whole number"),
        ({"param_dtype": "fp8"}, "param_dtype must be fp16 or bf16 or fp32"),
        ({"offload_to_cpu": 1}, "offload_to_cpu must be true or false"),
        ({"ignored_modules": ["this.Zen"]}, "ignored_modules names 'this.Zen'"),
        ({"recompute_modules": ["os.system"]}, "recompute_modules names 'os.system'"),
    ],
)
def test_a_bad_key_is_named_with_its_file(tmp_path, capsys, keys, message):
    with pytest.raises(OptionError, match=f"fsdp2.yaml.*{message}"):
        workload.train(with_yaml(Job(), tmp_path, **keys))
    assert "Zen of Python" not in capsys.readouterr().out


def test_a_trained_weight_is_not_left_whole_in_16_bits(tmp_path):
    with pytest.raises(UnsupportedError, match="small updates would be lost"):
        workload.train(with_yaml(Job(dtype="bfloat16"), tmp_path, ignored_modules=["embedding"]))


def test_lora_is_refused():
    with pytest.raises(UnsupportedError, match="FSDP does not combine with LoRA"):
        workload.train(Job(fsdp=True, config={"lora_target_modules": ["linear_qkv"]}))
