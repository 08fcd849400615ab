"""The suite runs on whichever backend `exec_adaptation()` chooses: tox runs it on two."""

import gc
import os

import pytest

import megatron_npu

os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
gc.disable()  # until the tests are collected: it would walk torch's and Megatron's objects in vain
ADAPTATION = megatron_npu.exec_adaptation()  # before any test module imports Megatron

pytest.register_assert_rewrite("tests.skips")

import torch  # noqa: E402
from hypothesis import settings  # noqa: E402

from megatron_npu.releases import NEWEST, Releases  # noqa: E402
from tests.harness import ranks as pools  # noqa: E402
from tests.harness import workload  # noqa: E402
from tests.harness.job import Job  # noqa: E402
from tests.harness.leftovers import forget_the_model  # noqa: E402
from tests.skips import TOO_FEW_DEVICES, release_in  # noqa: E402

pytest_plugins = ["tests.skips"]

settings.register_profile("quick", max_examples=25, derandomize=True, deadline=None, database=None)
settings.load_profile("quick")


def _applies(item):
    """Whether a test is for this backend and this release of Megatron."""
    if item.get_closest_marker("host" if ADAPTATION.backend == "npu" else "npu"):
        return False
    if item.get_closest_marker("newest") and not release_in(since=NEWEST):
        return False
    return all(ADAPTATION.megatron_version in span for span in _releases_of(item))


def _releases_of(item):
    marks = item.iter_markers("releases")
    return [Releases(mark.kwargs.get("since"), mark.kwargs.get("before")) for mark in marks]


@pytest.hookimpl(tryfirst=True)  # before -m chooses
def pytest_collection_modifyitems(config, items):
    gc.freeze()
    gc.enable()
    for item in items:
        if any(item.callspec.id in mark.args for mark in item.iter_markers("variations")):
            item.add_marker("exhaustive")
        if any(NEWEST not in span for span in _releases_of(item)):
            item.add_marker("oldest")
    config.hook.pytest_deselected(items=[item for item in items if not _applies(item)])
    items[:] = filter(_applies, items)


def pytest_report_header():
    return ADAPTATION.report().splitlines()[:2]


@pytest.fixture(scope="session", autouse=True)
def one_rank():
    torch.cuda.set_device(0)
    torch.distributed.init_process_group(
        "nccl", store=torch.distributed.HashStore(), rank=0, world_size=1
    )
    yield
    torch.distributed.destroy_process_group()


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def without_leftovers():
    forget_the_model()


@pytest.fixture
def model_parallel():
    with workload.model_parallel():
        yield


@pytest.fixture
def notices(caplog):
    """A function that returns what megatron_npu has told the user during this test."""
    megatron_npu.log.notice.cache_clear()
    return lambda: [
        record.getMessage() for record in caplog.records if record.name == "megatron_npu"
    ]


@pytest.fixture(scope="session")
def stock():
    pool = pools.stock_ranks()
    yield pool
    pool.close()


def skip_without_devices(count):
    if ADAPTATION.backend != "cpu" and torch.cuda.device_count() < count:
        pytest.skip(TOO_FEW_DEVICES)


@pytest.fixture(scope="session")
def ranks():
    """`ranks(n)` is a pool of n adapted ranks."""
    started = {}

    def pool_of(size):
        skip_without_devices(size)
        return started.setdefault(size, pools.forked_ranks(size))

    yield pool_of
    for pool in started.values():
        pool.close()


@pytest.fixture(scope="session")
def pretrainers():
    """Two ranks of their own, because `pretrain` leaves much behind in a process."""
    skip_without_devices(2)
    pool = pools.forked_ranks(2)
    yield pool
    pool.close()


@pytest.fixture(scope="module")
def four_pretrainers():
    skip_without_devices(4)
    pool = pools.forked_ranks(4)
    yield pool
    pool.close()


@pytest.fixture(scope="session")
def oracle(stock, tmp_path_factory):
    """`oracle(job)` gives the job with a stock checkpoint to load, and stock's run from it."""
    folders, histories = {}, {}

    def checkpoint(**shape):
        if repr(shape) not in folders:
            folder = str(tmp_path_factory.mktemp("stock"))
            stock.call(workload.train, Job(**shape, impl="local", steps=2, lr=1e-2, save=folder))
            folders[repr(shape)] = folder
        return folders[repr(shape)]

    def run(job):
        shape = (
            "style",
            "layers",
            "hidden",
            "ffn",
            "heads",
            "groups",
            "vocabulary",
            "length",
            "moe",
        )
        job = job.but(load=checkpoint(**{name: getattr(job, name) for name in shape}))
        run_as = ("dtype", "steps", "frozen", "load", "micro_batch", "global_batch", "documents")
        one_rank = Job(**{name: getattr(job, name) for name in (*shape, *run_as)})
        if repr(one_rank) not in histories:
            scaled = {"loss_scale": 256.0} if job.dtype == "float16" else {}
            histories[repr(one_rank)] = stock.call(
                workload.train, one_rank.but(impl="local", optimizer=scaled)
            )
        return job, histories[repr(one_rank)]

    return run
