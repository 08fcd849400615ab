"""One rank of a pool: call what the parent sends, until it hangs up."""

import gc
import os
import pkgutil
import sys
import traceback
from multiprocessing.connection import Client


def serve(address, setup):
    connection = Client(address)
    gc.disable()  # importing is a fifth faster
    pkgutil.resolve_name(setup)()
    import torch

    if (backend := os.environ.get("RANKS_BACKEND", "nccl")) == "nccl":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    torch.distributed.init_process_group(backend)
    gc.freeze()
    gc.enable()
    while True:
        try:
            function, args = connection.recv()
        except EOFError:
            return
        try:
            failed, result = False, pkgutil.resolve_name(function)(*args)
        except BaseException:
            failed, result = True, traceback.format_exc()
        connection.send((torch.distributed.get_rank(), failed, result))


if __name__ == "__main__":
    serve(*sys.argv[1:])
elif setup := os.environ.get("RANKS_CHILD_SETUP"):  # as a script's first lines would
    pkgutil.resolve_name(setup)()
