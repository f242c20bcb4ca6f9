"""What depends on the machine and the build: instruction sets, threads, the driver, and the library's symbols."""

import subprocess
from pathlib import Path

import pytest
import rapt
from conftest import ISAS, output_of
from rapt._native import LIB

NO_TORCH = "import sys; sys.modules['torch'] = None; import rapt\n"


@pytest.mark.parametrize("name", ISAS)
def test_environment_forces_an_instruction_set(name):
    program = NO_TORCH + f"print(*(rapt.supports('cpu', 'float32', 8, provider=p) for p in (None, 'cpu:{ISAS[-1]}')))"
    printed = output_of(program, RAPT_CPU_ISA=name)
    assert f"kernel='{name}'" in printed and (name == ISAS[-1] or f"RAPT_CPU_ISA is {name}, which is below" in printed)


def test_instruction_set_that_is_not_here():
    absent = "avx2" if "neon" in ISAS else "neon"
    assert f"lacks {absent}" in rapt.supports("cpu", "float32", 8, provider=f"cpu:{absent}").reason
    program = NO_TORCH + "import numpy; rapt.flash_attn_func(*numpy.ones((3, 1, 1, 1, 8), 'f'))"
    assert f"RAPT_CPU_ISA is '{absent}', expected one that runs here: portable" in output_of(
        program, RAPT_CPU_ISA=absent
    )


THREADS = """
import os, threading, torch, rapt

def new_threads(work):
    before = set(os.listdir("/proc/self/task"))
    work()
    print(len(set(os.listdir("/proc/self/task")) - before), end=" ")

x = torch.ones(1, 300, 8, 16)
torch.set_num_threads(3)
torch.ones(1 << 22).sum()
new_threads(lambda: rapt.flash_attn_func(x, x, x))
other = threading.Thread(target=new_threads, args=[lambda: rapt.flash_attn_func(x, x, x)])
other.start()
other.join()
"""


def test_torch_sets_the_threads_and_shares_its_pool():
    """Another calling thread gets a team of its own, as it would from torch."""
    assert output_of(THREADS, OMP_NUM_THREADS="7") == "0 2 "


FORK = """
import os, signal, numpy, torch
torch.set_num_threads(3)
x = numpy.ones((1, 300, 8, 16), "f")
{}
if os.fork() == 0:
    signal.alarm(20)
    import rapt
    print(rapt.flash_attn_func(x, x, 3 * x).mean().round(3), flush=True)
    os._exit(0)
os.wait()
"""


@pytest.mark.parametrize("parent", ["import rapt; rapt.flash_attn_func(x, x, x)", "torch.ones(1 << 22).sum()"])
def test_a_forked_child_computes(parent):
    assert output_of(FORK.format(parent), OMP_NUM_THREADS="3", PYTHONWARNINGS="ignore") == "3.0\n"


def test_driver_that_is_too_old(tmp_path):
    if next(p for p in rapt.providers() if p.name == "cuda").absent:
        pytest.skip("built without CUDA")
    source = "int cuDriverGetVersion(int *version) { *version = 11040; return 0; }"
    subprocess.run(
        ["cc", "-shared", "-fPIC", "-xc", "-", "-o", tmp_path / "libcuda.so.1"], input=source.encode(), check=True
    )
    printed = output_of(NO_TORCH + "print(rapt.supports('cuda', 'float16', 64))", LD_LIBRARY_PATH=str(tmp_path))
    assert "The NVIDIA driver, for CUDA 11.4, is too old. This build needs an NVIDIA driver for CUDA" in printed


def test_exported_symbols_are_those_listed():
    command = ["nm", "-D", "--defined-only", "--format=just-symbols", str(LIB / "librapt.so")]
    listed = (Path(__file__).parent / "installed/symbols.txt").read_text()
    assert sorted(subprocess.check_output(command, text=True).split()) == listed.split()
