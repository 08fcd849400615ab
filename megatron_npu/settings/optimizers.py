"""What Muon and QK-clip need of the installation, and of the other settings."""

import importlib.util
from argparse import Namespace

from megatron_npu import backends, compat
from megatron_npu.errors import OptionError, Problems, SetupError, UnsupportedError
from megatron_npu.settings.options import get

MUONS = ("muon", "dist_muon", "adaptive_muon")
INSTALL = "pip install absl-py && pip install --no-deps --ignore-requires-python"


def check(args: Namespace) -> Problems:
    yield from _muon(args)
    if get(args, "qk_clip") and not (0 < args.qk_clip_alpha < 1 and args.qk_clip_threshold > 0):
        yield OptionError("--qk-clip needs an alpha between 0 and 1, and a threshold above 0.")
    if get(args, "qk_clip") and not get(args, "multi_latent_attention"):
        if get(args, "qk_layernorm") or get(args, "qk_l2_norm"):
            yield UnsupportedError(
                "--qk-clip scales weights, which a norm of the queries and keys would undo. That "
                "norm bounds the logits already, so leave --qk-clip out."
            )
        groups = args.num_query_groups if get(args, "group_query_attention") else None
        if groups and groups < args.tensor_model_parallel_size:
            yield UnsupportedError("--qk-clip needs a query group for each tensor-parallel rank.")


def _muon(args: Namespace) -> Problems:
    if (name := get(args, "optimizer")) in (None, "adam", "sgd"):
        return
    others = {name, get(args, "muon_scalar_optimizer")} - {*MUONS, "adam", None}
    if others and backends.activate().name != "cuda":
        yield UnsupportedError(
            f"The optimizer {others.pop()} is compiled for CUDA. Use adam, sgd or muon."
        )
    elif not compat.HAS_MUON:
        yield UnsupportedError(
            f"--optimizer {name} needs Megatron 0.18. Upgrade from {compat.release()}."
        )
    elif get(args, "fp16"):
        yield UnsupportedError(f"--optimizer {name} does not scale the loss. Train in bf16.")
    elif get(args, "use_precision_aware_optimizer"):
        yield UnsupportedError(
            f"--use-precision-aware-optimizer and --o2-optimizer are for Adam, and not for {name}."
        )
    elif not all(map(importlib.util.find_spec, ("emerging_optimizers", "absl"))):
        yield SetupError(
            f"Megatron takes --optimizer {name} from a package of NVIDIA's, which runs here on "
            f"Python 3.10 and later. Run `{INSTALL} emerging-optimizers==0.3.0`."
        )
