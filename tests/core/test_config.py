import copy
import dataclasses
import pickle

import pytest
import torch
from megatron.core.transformer.enums import AttnBackend
from megatron.core.transformer.transformer_config import MLATransformerConfig, TransformerConfig

import megatron_npu
from megatron_npu.errors import OptionError, UnsupportedError
from tests.harness import workload
from tests.harness.job import Job
from tests.support import ON_NPU, Calls

SHAPE = {"num_layers": 2, "hidden_size": 64, "num_attention_heads": 4}


@dataclasses.dataclass
class DefinedAfterAdaptation(TransformerConfig):
    extra: int = 1


@pytest.mark.smoke
@pytest.mark.parametrize("kind", [TransformerConfig, MLATransformerConfig, DefinedAfterAdaptation])
def test_options_are_fields_that_survive_replace_copy_and_pickle(kind):
    assert kind(**SHAPE).optimization_level == 2
    config = kind(**SHAPE, optimization_level=1, use_fused_rmsnorm=False)
    assert type(config) is kind
    config.init_method = config.output_layer_init_method = config.embedding_init_method = None
    replaced = dataclasses.replace(config, num_layers=4)
    for other in (replaced, copy.deepcopy(config), pickle.loads(pickle.dumps(config))):
        assert (other.optimization_level, other.use_fused_rmsnorm) == (1, False)


def test_unknown_keywords_and_bad_values_are_refused():
    with pytest.raises(TypeError, match="optimisation_level"):
        TransformerConfig(**SHAPE, optimisation_level=1)
    with pytest.raises(OptionError, match=r"optimization_level must be one of \(0, 1, 2\)"):
        TransformerConfig(**SHAPE, optimization_level=3)
    with pytest.raises(OptionError, match="attention_backend must be one of"):
        TransformerConfig(**SHAPE, attention_backend="fast")


def test_faults_of_several_kinds_come_in_one_message():
    faults = {"fp8": "hybrid", "num_moe_experts": 3, "expert_model_parallel_size": 2}
    with pytest.raises(UnsupportedError, match=r"(?s)fp8.*3 experts.*attention_backend"):
        TransformerConfig(**SHAPE, **faults, attention_backend="fast")


def test_all_that_we_lack_is_refused_in_one_message():
    with pytest.raises(UnsupportedError) as refusal:
        TransformerConfig(**SHAPE, fp8="hybrid", cpu_offloading=True, enable_cuda_graph=True)
    for expected in ("fp8=hybrid", "train in bf16", "cpu_offloading", "enable_cuda_graph"):
        assert expected in str(refusal.value)


def test_a_speed_up_that_we_lack_is_turned_off_with_a_notice(notices):
    config = TransformerConfig(**SHAPE, defer_embedding_wgrad_compute=True)
    assert not config.defer_embedding_wgrad_compute
    assert "defer_embedding_wgrad_compute is turned off" in notices()[0]


@pytest.mark.npu
def test_an_fp64_router_is_refused_where_it_would_be_fp32():
    with pytest.raises(UnsupportedError, match="moe_router_dtype=fp64: use fp32"):
        TransformerConfig(**SHAPE, num_moe_experts=2, moe_router_dtype="fp64")


def test_the_environment_switches_operators_off_without_any_code(monkeypatch, model_parallel):
    monkeypatch.setenv("MEGATRON_NPU_DISABLE_OPS", "rms_norm, adamw, layer_norm, gelu")
    assert fused_operators() == ALL - {"rmsnorm"}
    with Calls() as calls:
        workload.Trainer(Job("gpt2")).step(0)
    assert not {"aten::_fused_adamw_", "aten::native_layer_norm", "npu::npu_gelu"} & {*calls.counts}
    monkeypatch.setenv("MEGATRON_NPU_DISABLE_OPS", "rmsnorm")
    with pytest.raises(OptionError, match=r"Correct MEGATRON_NPU_DISABLE_OPS: .* decoding, rms_n"):
        megatron_npu.exec_adaptation()


def test_megatrons_own_checks_still_run():
    with pytest.raises(ValueError, match="num_attention_heads"):
        TransformerConfig(**SHAPE, tensor_model_parallel_size=3)


def test_a_virtual_pipeline_of_one_is_none():
    config = TransformerConfig(
        **SHAPE, virtual_pipeline_model_parallel_size=1, overlap_p2p_comm=True
    )
    assert (config.virtual_pipeline_model_parallel_size, config.overlap_p2p_comm) == (None, False)


def fused_operators(impl="transformer_engine", dtype="float32", made=None, **config):
    """Which fused forms a Llama runs: torch_npu's kernels, or our autograd functions."""
    model = workload.make_model(Job(impl=impl, dtype=dtype, config=config), made)
    with Calls() as calls:
        logits = model(torch.zeros(2, 32, dtype=torch.long).cuda(), None, None)
    seen, pending = set(), [logits.grad_fn]
    while pending:
        if (node := pending.pop()) is not None and node not in seen:
            seen.add(node)
            pending += [following for following, _ in node.next_functions]
    names = (
        " ".join(calls.npu if ON_NPU else [node.name() for node in seen]).lower().replace("_", "")
    )
    return {
        name
        for name in ("rmsnorm", "swiglu", "rotary", "attention", "maskedsoftmax")
        if name in names
    }


ALL = {"rmsnorm", "swiglu", "rotary", "attention"}


@pytest.mark.parametrize("impl", ["transformer_engine", "local"])
@pytest.mark.parametrize(
    ("config", "unfused"),
    [
        ({}, set()),
        ({"optimization_level": 1}, set()),
        ({"optimization_level": 0}, ALL),
        ({"use_fused_rmsnorm": False}, {"rmsnorm"}),
        ({"use_fused_swiglu": False}, {"swiglu"}),
        ({"bias_activation_fusion": False}, {"swiglu"}),
        ({"use_fused_rotary_pos_emb": False}, {"rotary"}),
        ({"apply_rope_fusion": False}, {"rotary"}),
        ({"disable_ops": "attention,npu_rms_norm"}, {"attention", "rmsnorm"}),
        ({"disable_ops": ["swiglu", "rotary"]}, {"swiglu", "rotary"}),
    ],
    ids=str,
)
def test_a_plain_config_is_fused_and_each_switch_is_honoured(model_parallel, impl, config, unfused):
    assert fused_operators(impl, **config) == ALL - unfused


@pytest.mark.parametrize("spell", [str, AttnBackend.__getitem__], ids=["string", "enum"])
@pytest.mark.parametrize("backend", ["auto", "flash", "fused", "unfused", "local"])
def test_the_attention_backend_that_is_asked_for_runs(model_parallel, monkeypatch, backend, spell):
    for variable in ("NVTE_FLASH_ATTN", "NVTE_FUSED_ATTN", "NVTE_UNFUSED_ATTN"):
        monkeypatch.setenv(variable, "")  # Megatron sets these for the whole process
        monkeypatch.delenv(variable)
    ran = fused_operators(dtype="bfloat16", attention_backend=spell(backend))
    is_fused = backend not in ("unfused", "local")
    assert ("attention" in ran) == is_fused
    assert ("maskedsoftmax" in ran) == (ON_NPU and not is_fused)


def test_fields_that_are_set_later_count_when_the_model_is_built(model_parallel):
    config = workload.make_config(Job())
    assert fused_operators(made=config) == ALL
    config.optimization_level = 0
    assert fused_operators(made=config) == set()
    config.optimization_level = 2
    assert fused_operators(made=config) == ALL
    config.apply_rope_fusion, config.activation_func_clamp_value = False, 7.0
    assert fused_operators(made=config) == ALL - {"rotary", "swiglu"}
    config.fp8 = "hybrid"
    with pytest.raises(UnsupportedError, match="fp8"):
        workload.make_model(Job(), config)


def test_replacing_the_activation_drags_no_fusion_along(model_parallel):
    gelu = {"gated_linear_unit": False, "activation_func": torch.nn.functional.gelu}
    config = dataclasses.replace(workload.make_config(Job()), **gelu)
    assert fused_operators(made=config) == ALL - {"swiglu"}
