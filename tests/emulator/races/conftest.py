import pytest

from megatron_npu.emulator.environment import RACES_VARIABLE
from tests.harness.launch import start_adapted
from tests.harness.ranks import Ranks


@pytest.fixture(scope="package")
def watched(tmp_path_factory):
    """`watched(n)` is a pool of n ranks under the race detector."""
    pools, variables = {}, {RACES_VARIABLE: str(tmp_path_factory.mktemp("races"))}

    def pool_of(size, purpose=""):
        setup = "tests.emulator.races.watching:install"
        return pools.setdefault((size, purpose), Ranks(size, setup, variables, start_adapted))

    yield pool_of
    for pool in pools.values():
        pool.close()
