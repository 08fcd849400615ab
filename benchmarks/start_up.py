"""What adaptation adds to importing Megatron: `python -m benchmarks.start_up`."""

import os
import statistics
import subprocess
import sys

# What any training script imports, with no more help than Megatron needs to import without a GPU.
IMPORTS = """
import megatron.core.distributed, megatron.core.models.gpt.gpt_layer_specs
import megatron.core.datasets.gpt_dataset, megatron.core.optimizer
"""
STOCK = """
import sys; sys.modules["torch_npu"] = None
from tests.harness import stock
stock.import_megatron()
"""
ADAPTED = "import megatron_npu; megatron_npu.exec_adaptation(backend='cpu')"


def seconds(prelude):
    """Return how long a new Python takes to run `prelude` and then import Megatron."""
    timed = (
        f"import time; t = time.perf_counter()\n{prelude}\n{IMPORTS}print(time.perf_counter() - t)"
    )
    environment = os.environ | {"TORCH_DEVICE_BACKEND_AUTOLOAD": "0"}
    command = [sys.executable, "-W", "ignore", "-c", timed]
    return float(subprocess.check_output(command, env=environment, text=True).split()[-1])


def measure(runs=5):
    """Print the median time to import Megatron, without the adaptation and with it."""
    pairs = [(seconds(STOCK), seconds(ADAPTED)) for _ in range(runs)]
    stock, adapted = map(statistics.median, zip(*pairs, strict=True))
    print(f"\nImporting Megatron: {stock:.2f} s upstream, {adapted:.2f} s adapted", flush=True)


if __name__ == "__main__":
    measure()
