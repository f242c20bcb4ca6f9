import contextlib
import os
import subprocess
import sys
from dataclasses import dataclass

import pytest
import rapt
import torch
from hypothesis import HealthCheck, settings
from torch.utils._pytree import tree_map_only

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=int(os.environ.get("RAPT_TEST_EXAMPLES", "150")),
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@contextlib.contextmanager
def cpu_threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


@dataclass(frozen=True)
class Target:
    provider: str
    device: str = "cpu"

    @property
    def info(self):
        return next(p for p in rapt.providers() if p.name == self.provider.partition(":")[0])

    @property
    def is_complete(self):
        """It may refuse nothing."""
        return self.info.name in ("reference", "cpu", "cuda", "aten")

    @property
    def finds_faults_late(self):
        return self.info.name == "cuda"

    def to(self, value):
        return value.to(self.device) if isinstance(value, torch.Tensor) else value

    def call(self, function, *positional, **keywords):
        """With tensors of the CPU, whose storages go to the device and come back, so views and aliases stay so."""
        storages = {}

        def moved(x):
            storage = x.untyped_storage()
            _, there = storages.setdefault(storage.data_ptr(), (storage, storage.to(device=self.device)))
            return torch.empty(0, dtype=x.dtype, device=self.device).set_(
                there, x.storage_offset(), x.shape, x.stride()
            )

        positional, keywords = tree_map_only(torch.Tensor, moved, (positional, keywords))
        try:
            result = function(*positional, **keywords, provider=self.provider)
            rapt.check()
        finally:
            for storage, there in storages.values():
                storage.copy_(there)
        return tree_map_only(torch.Tensor, torch.Tensor.cpu, result)

    def tensor(self, values, dtype=torch.int32):
        return torch.tensor(values, dtype=dtype, device=self.device)

    def randn(self, *shape, dtype=torch.bfloat16):
        return torch.randn(*shape).to(dtype).to(self.device)


def output_of(program, **environment):
    done = subprocess.run([sys.executable, "-c", program], env=os.environ | environment, capture_output=True, text=True)
    return done.stdout + done.stderr


needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
GPU_TARGETS = [
    pytest.param(Target(name, "cuda"), marks=needs_gpu, id=name) for name in ("cuda", "cuda:mma", "cuda:plain")
]
ISAS = [
    name
    for name in ("portable", "neon", "avx2", "avx512", "avx512bf16", "amx")
    if rapt.supports("cpu", "bfloat16", 64, provider=f"cpu:{name}")
]
LOWER_ISAS = [f"cpu:{name}" for name in ISAS[:-1]]  # `cpu` is the last one
TARGETS = [
    *(pytest.param(Target(name), id=name) for name in ("reference", "cpu", *LOWER_ISAS)),
    pytest.param(Target("aten"), id="aten-cpu"),
    pytest.param(Target("aten", "cuda"), marks=needs_gpu, id="aten-gpu"),
    *GPU_TARGETS,
]
# tests/test_vendors.py runs the suite again, in a process of its own for each stand-in.
if STAND_IN := os.environ.get("RAPT_TEST_STAND_IN"):
    from standins import platform

    TARGETS = [pytest.param(Target(STAND_IN, platform.install()), id="stand-in")]


@pytest.fixture(params=TARGETS)
def target(request):
    return request.param


@pytest.fixture(params=[x for x in TARGETS if x.id != "reference"])
def tiled(request):
    """For large cases that are about tiles and splits, of which `reference` has none."""
    return request.param


@pytest.fixture(params=[x for x in TARGETS if x.id.startswith(("reference", "cpu", "cuda"))])
def own(request):
    """Rapt's own providers."""
    return request.param


@pytest.fixture(params=GPU_TARGETS)
def gpu(request):
    return request.param


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=needs_gpu)])
def here(request):
    """A device with its default provider."""
    return Target(request.param, request.param)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    """A vendor's provider may refuse a test's call; tests/test_vendors.py says what each must accept."""
    try:
        return (yield)
    except NotImplementedError as error:
        if "target" not in item.funcargs or item.funcargs["target"].is_complete or "refuses" not in str(error):
            raise
        pytest.skip(str(error))


@pytest.fixture(autouse=True)
def _seeded_and_faultless():
    torch.manual_seed(0)
    yield
    rapt.check()


@pytest.fixture(autouse=True)
def _nothing_compiled():
    """torch compiles a function only 8 times, and tests share functions, as all of Transformers' models do."""
    if "torch._dynamo" in sys.modules:  # its import takes seconds
        torch.compiler.reset()
