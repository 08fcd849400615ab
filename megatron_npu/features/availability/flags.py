"""What high availability needs of the other flags."""

from pathlib import Path
from typing import Any

from megatron.core.package_info import __version__ as release

from megatron_npu.errors import OptionError, UnsupportedError
from megatron_npu.releases import Releases
from megatron_npu.settings import options

_EXCLUDED = """data_parallel_random_init exit_signal_handler optimizer_cpu_offload use_custom_fsdp
    use_fsdp1 use_megatron_fsdp use_torch_fsdp2 sequence_packing_scheduler inprocess_restart
    overlap_param_gather_with_optimizer_step ckpt_step lora_load no_load_optim no_load_rng
    no_save_optim no_save_rng"""


def check_availability_flags(args: Any) -> None:
    if not options.value(args, "enable_high_availability"):
        if options.value(args, "enable_optimizer_state_local_copy"):
            raise OptionError("The optimizer's local copy needs --enable-high-availability.")
        return
    found = ["--" + name.replace("_", "-") for name in _EXCLUDED.split() if getattr(args, name, 0)]
    if args.optimizer != "adam":
        found.append(f"--optimizer {args.optimizer}")
    if args.num_distributed_optimizer_instances > 2:
        found.append("more than two optimizer instances")
    if args.expert_model_parallel_size > 1 and release in Releases(before="0.13"):
        found.append("expert parallelism on Megatron 0.12, whose replicas cannot do it")
    if found:
        raise UnsupportedError(f"High availability does not combine with {', '.join(found)}.")
    _check_replicas(args)
    if not args.save:
        raise OptionError("High availability writes to --save. Name a folder that all nodes share.")
    if args.finetune or Path(args.load or args.save).resolve() != Path(args.save).resolve():
        raise OptionError(
            "A restart must resume from --save, so --load must name that folder too. To start from "
            "other weights, pass --pretrained-checkpoint in the place of --finetune."
        )
    args.load = args.save
    args.barrier_with_L1_time = False  # with which the update would wait for every rank
    args.use_distributed_optimizer, args.num_distributed_optimizer_instances = True, 2


def _check_replicas(args: Any) -> None:
    stage = args.world_size // args.pipeline_model_parallel_size
    sizes = {"data-parallel": stage // args.tensor_model_parallel_size}
    if args.num_experts:
        tensor = args.expert_tensor_parallel_size or args.tensor_model_parallel_size
        sizes["expert-data-parallel"] = stage // (tensor * args.expert_model_parallel_size)
    for kind, size in sizes.items():
        if size % 2:
            raise OptionError(
                f"High availability pairs the replicas, and the {kind} size is {size}. Choose a "
                "layout in which it is even."
            )
