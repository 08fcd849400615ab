"""MindSpeed's flags for the parallel layout and its process groups, as Megatron's."""

from argparse import Namespace

from megatron_npu.log import notice
from megatron_npu.settings.mindspeed.spellings import Given, Refusal, assign


def experts_over_tensor_ranks(args: Namespace, given: Given) -> None:
    if not args.num_experts:
        raise Refusal("It needs --num-experts.")
    if args.expert_tensor_parallel_size not in (None, 1, args.tensor_model_parallel_size):
        raise Refusal("It contradicts --expert-tensor-parallel-size. Leave one out.")
    args.expert_model_parallel_size *= args.tensor_model_parallel_size
    args.expert_tensor_parallel_size = 1


def ulysses_degree(args: Namespace, given: Given) -> None:
    degree, ranks = given["ulysses_degree_in_cp"], args.context_parallel_size
    if args.context_parallel_algo != "hybrid_cp_algo" or ranks == 1:
        notice("--ulysses-degree-in-cp is for hybrid_cp_algo on several ranks, as in MindSpeed.")
    elif degree < 1 or ranks % degree:
        raise Refusal(f"It must divide --context-parallel-size {ranks}.")
    else:
        assign(args, "hierarchical_context_parallel_sizes", [degree, ranks // degree])


def without_gloo(args: Namespace, given: Given) -> None:
    is_torch_format = args.ckpt_format == "torch" or args.use_legacy_models
    if is_torch_format and (args.use_distributed_optimizer or args.enable_high_availability):
        notice("Gloo's groups stay, since Megatron saves this optimizer's torch format over them.")
        return
    for name in {"enable_gloo_process_groups", "use_gloo_process_groups"} & vars(args).keys():
        setattr(args, name, False)
