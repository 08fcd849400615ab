"""Pretrain a GPT with Megatron's flags: `torchrun ... -m megatron_npu.pretrain_gpt ARGS`."""

import sys

from megatron_npu import MegatronNpuError, exec_adaptation


def main() -> None:
    try:
        exec_adaptation()
        from megatron_npu.features.gpt_script import pretrain_gpt

        pretrain_gpt()
    except MegatronNpuError as error:
        sys.exit(f"megatron_npu: {error}")


if __name__ == "__main__":
    main()
elif __name__ == "__mp_main__":  # a process that Megatron spawns to save a checkpoint
    exec_adaptation()
