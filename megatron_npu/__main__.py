"""`python -m megatron_npu` is the `megatron-npu` command."""

from megatron_npu.cli.main import main

if __name__ == "__main__":
    raise SystemExit(main())
