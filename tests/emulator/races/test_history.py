"""The allocator calls the history from any thread."""

import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from megatron_npu.emulator.races.history import History


@pytest.mark.host
def test_a_block_is_found_while_another_thread_frees_its_neighbours(request):
    history, interval = History(), sys.getswitchinterval()
    request.addfinalizer(lambda: sys.setswitchinterval(interval))
    sys.setswitchinterval(1e-6)

    def use(address):
        for _ in range(20_000):
            history.allocate(address)
            history.record_stream(address, stream=address)
            assert history.block_at(address + 1).recorded_streams == {address}
            history.erase_stream(address, stream=address)
            history.free(address)

    with ThreadPoolExecutor() as threads:
        list(threads.map(use, (512, 1024)))
