import os
from dataclasses import dataclass

import pytest
import rapt
import torch
from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=int(os.environ.get("RAPT_TEST_EXAMPLES", "150")),
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@dataclass(frozen=True)
class Target:
    provider: str

    @property
    def device(self):
        return "cuda" if self.provider.startswith("cuda") else "cpu"

    def to(self, value):
        return value.to(self.device) if isinstance(value, torch.Tensor) else value

    def tensor(self, values, dtype=torch.int32):
        return torch.tensor(values, dtype=dtype, device=self.device)

    def randn(self, *shape, dtype=torch.bfloat16):
        return torch.randn(*shape).to(dtype).to(self.device)


needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
GPU_PROVIDERS = [pytest.param(name, marks=needs_gpu) for name in ("cuda", "cuda:mma", "cuda:plain")]


@pytest.fixture(params=["reference", "cpu", "cpu:portable", *GPU_PROVIDERS])
def target(request):
    return Target(request.param)


@pytest.fixture(params=GPU_PROVIDERS)
def gpu(request):
    return Target(request.param)


@pytest.fixture(autouse=True)
def _seeded_and_faultless():
    torch.manual_seed(0)
    yield
    rapt.check()
