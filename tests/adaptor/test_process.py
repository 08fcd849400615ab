"""Adaptation in fresh processes: any import order, and nothing done to the rest of the process."""

import json
import sys

import pytest
import torch

from tests.skips import release_in
from tests.support import DEVICE, before_python_path, python, run, write_files

TRAIN = """
import torch
from tests.harness import workload
from tests.harness.job import Job
torch.cuda.set_device(0)
store = torch.distributed.HashStore()
torch.distributed.init_process_group("nccl", store=store, rank=0, world_size=1)
with torch.compiler.set_stance("fail_on_recompile"):  # so that compiling anything fails
    losses = workload.train(Job("gpt2", steps=2, config={"bias_dropout_fusion": True}))["loss"]
"""

OBSERVE = """
import builtins, importlib.util, json, logging, sys, typing, warnings

sys.argv = ["host.py", "--optimization-level", "0", "--not-a-flag", "+hydra.style=1"]
import megatron_npu
facts = {"imported_early": sorted({"torch", "megatron"} & set(sys.modules))}
import torch

# torch itself imports triton where that is installed.
packages = ["apex", "transformer_engine", "flash_attn", "triton"]
packages = [name for name in packages if not importlib.util.find_spec(name)]

def snapshot():
    return {
        "compile": torch.compile,
        "view": torch.Tensor.view,
        "import": builtins.__import__,
        "typing": sorted(vars(typing)),
        "find_spec": [importlib.util.find_spec(name) for name in packages],
        "modules": [name in sys.modules for name in packages],
        "logging": (logging.root.level, list(logging.root.handlers)),
        "argv": list(sys.argv),
        "warn_once": ("once", None, Warning, None, 0) in warnings.filters,
    }

before = snapshot()
first = megatron_npu.exec_adaptation()
facts["changed"] = [name for name, value in snapshot().items() if value != before[name]]
facts["imported_training"] = "megatron.training" in sys.modules

from megatron.core.transformer import TransformerConfig
def options():
    config = TransformerConfig(num_layers=1, hidden_size=8, num_attention_heads=1)
    return [config.optimization_level, config.use_fused_rmsnorm]

facts["options"] = [options()]
post_init = TransformerConfig.__post_init__
second = megatron_npu.exec_adaptation(optimization_level=1)
facts["options"].append(options())
import megatron_npu.auto
megatron_npu.exec_adaptation(config={"patch": {"use_fused_rmsnorm": False}})
facts["options"].append(options())
is_one = first is second is megatron_npu.auto.adaptation
facts["patched_once"] = is_one and post_init is TransformerConfig.__post_init__

from megatron.core.tensor_parallel import random
first.undo()
config = TransformerConfig(num_layers=1, hidden_size=8, num_attention_heads=1)
facts["undone"] = [random._set_cuda_rng_state.__module__, hasattr(config, "optimization_level")]
megatron_npu.exec_adaptation()
facts["options"].append(options())
"""


@pytest.fixture(scope="module")
def facts():
    result = python(OBSERVE + TRAIN + "print(json.dumps(facts | {'losses': losses}))")
    return json.loads(result.stdout.splitlines()[-1])


def test_importing_us_loads_neither_torch_nor_megatron(facts):
    assert facts["imported_early"] == []


def test_compile_view_find_spec_and_logging_are_what_they_were(facts):
    assert facts["changed"] == []
    assert not facts["imported_training"]


def test_argv_is_not_read(facts):
    assert facts["options"][0] == [2, True]


def test_adapting_again_changes_only_the_defaults_that_it_names(facts):
    assert facts["patched_once"]
    assert facts["options"][1:3] == [[1, True], [1, False]]


def test_after_undo_megatron_is_stock_and_can_be_adapted_again(facts):
    assert facts["undone"] == ["megatron.core.tensor_parallel.random", False]
    assert facts["options"][3] == [2, True]
    assert facts["losses"][1] < facts["losses"][0]


MEGATRON_FIRST = """
import inspect, json, sys, torch
{import_megatron}
from megatron.core.transformer.dot_product_attention import DotProductAttention as Renamed
from torch.optim import AdamW
import tests.harness.workload

def attributes():
    modules = [module for name, module in sys.modules.items() if name.startswith("megatron.")]
    classes = [
        value for module in modules for value in vars(module).values()
        if inspect.isclass(value) and value.__module__ == module.__name__
    ]
    return [(owner, dict(vars(owner))) for owner in modules + classes]

before = attributes()
import megatron_npu
adaptation = megatron_npu.exec_adaptation()
aliases = [Renamed.__module__, AdamW.__module__]
adaptation.undo()
changed = [
    (str(owner), name) for owner, saved in before for name in saved.keys() | vars(owner).keys()
    if vars(owner).get(name, ...) is not saved.get(name, ...)
    and not name.startswith("__") and not inspect.ismodule(vars(owner).get(name))
]
megatron_npu.exec_adaptation()
"""
# What a user whose Megatron imports unaided has: Python 3.12, and triton. 0.17 needs them only
# for Muon's package.
AIDED = """
import typing, typing_extensions, warnings, unittest.mock, torch._dynamo, torch._inductor.compile_fx
typing.override, typing.Self = typing_extensions.override, typing_extensions.Self
typing.NamedTuple = typing_extensions.NamedTuple
warn, warnings.warn = warnings.warn, lambda *a, skip_file_prefixes=(), **k: warn(*a, **k)
sys.modules["triton"] = sys.modules["triton.language"] = unittest.mock.MagicMock(__version__="3.0")
import megatron.core, megatron.core.models.gpt.gpt_layer_specs
del sys.modules["triton"], sys.modules["triton.language"]
"""


def test_megatron_may_be_imported_first_and_undo_restores_every_attribute(facts):
    source = MEGATRON_FIRST.format(import_megatron=AIDED if release_in(since="0.17") else "")
    result = python(source + TRAIN + "print(json.dumps([aliases, changed, losses]))")
    aliases, changed, losses = json.loads(result.stdout.splitlines()[-1])
    assert aliases == ["megatron_npu.core.transformer.dot_product_attention", "torch.optim.adamw"]
    assert changed == []
    assert losses == facts["losses"]


SPAWNING = """
import multiprocessing, sys
from megatron.core.transformer.dot_product_attention import DotProductAttention
import neighbour

def report(queue):
    queue.put(DotProductAttention.__module__)

if __name__ == "__main__":
    context = multiprocessing.get_context("spawn")
    queue = context.Queue()
    child = context.Process(target=report, args=(queue,))
    child.start()
    child.join()
    print(queue.get(timeout=1), sys.argv[1:], __file__ == sys.argv[0])
"""


@pytest.mark.host
def test_run_executes_a_script_whose_spawned_workers_come_up_adapted(tmp_path):
    write_files(tmp_path, {"script.py": SPAWNING, "neighbour.py": ""})
    result = run(sys.executable, "-m", "megatron_npu.run", tmp_path / "script.py", "--flag", "1")
    ours = "megatron_npu.core.transformer.dot_product_attention"
    assert result.stdout.splitlines()[-1] == f"{ours} ['--flag', '1'] True"


@pytest.mark.host
def test_broken_packages_are_kept_out_of_megatron_and_nobody_else(tmp_path, facts):
    packages = ("transformer_engine", "apex", "flash_attn")
    write_files(
        tmp_path, {f"{name}/__init__.py": "raise OSError('no libcudnn')" for name in packages}
    )
    check = """
import pytest
import megatron.core.models.bert.bert_layer_specs, megatron.core.models.vision.clip_vit_model
with pytest.raises(OSError, match="no libcudnn"):
    import transformer_engine
print(losses)
"""
    result = python(
        "import megatron_npu.auto" + TRAIN + check, PYTHONPATH=before_python_path(tmp_path)
    )
    assert json.loads(result.stdout.splitlines()[-1]) == facts["losses"]


@pytest.mark.each_backend
def test_other_libraries_keep_working():
    def function(x):
        return torch.zeros(3, device=x.device) + x.sin()

    x = torch.ones(3)
    assert torch.equal(torch.compile(function, backend="eager", fullgraph=True)(x), x.sin())
    assert torch.equal(torch.jit.script(function)(x), x.sin())
    assert x.type() == "torch.FloatTensor"
    assert x.cuda().type() == (
        "torch.FloatTensor" if DEVICE == "cpu" else f"torch.{DEVICE}.FloatTensor"
    )
    with torch.device("meta"):
        assert torch.empty(2).is_meta
    with pytest.raises(RuntimeError, match="view size is not compatible"):
        torch.ones(2, 3).t().view(-1)
