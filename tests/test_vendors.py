"""The plug-ins: built by `rapt plugin` against stand-ins, and then put through the suite."""

import functools
import os
import re
import shutil
import sys
from pathlib import Path

import pytest
from conftest import needs_gpu
from rapt.cli import main
from standins.kit import VERSIONS, Kit, in_parallel, run

TESTS = Path(__file__).parent
SUITE = ["property", "known_traps", "bad_values", "arguments", "merge_and_write", "lightning", "on_stand_in"]
OWN = ["property", "on_stand_in"], "and (test_any_case or on_stand_in)"
# The stand-ins compute one sequence at a time, and slowly.
TOO_LARGE = (
    "65536 or 1024_requests or few_and_many or (both_sides and not 1-dtype0-True-64) or split_keys"
    " or 4096_steps or 256k"
)


def run_suite(kit, version, files, only=""):
    """Gives the number of tests that passed."""
    report = run(
        sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider",
        *(TESTS / f"test_{name}.py" for name in files), "-k", f"stand-in and not ({TOO_LARGE}) {only}",
        RAPT_TEST_EXAMPLES="30", **kit.running(version),
    )  # fmt: skip
    return int(re.search(r"(\d+) passed", report)[1])


@pytest.fixture(scope="module")
def kit(tmp_path_factory):
    return Kit(tmp_path_factory.mktemp("stand-ins"))


@pytest.fixture(scope="module")
def build(kit):
    """Builds each version's plug-in once, and gives what the command printed for each."""
    return functools.partial(in_parallel, functools.cache(kit.build))


@pytest.mark.timeout(1200)
def test_contract(kit, build):
    """The other vendors share NVIDIA's adapter, and `aten` takes the whole suite on the CPU."""
    build(["ascend", "nvidia", "metax", "cambricon"])
    assert min(in_parallel(lambda version: run_suite(kit, version, SUITE), ("ascend", "nvidia"))) > 90
    assert min(in_parallel(lambda version: run_suite(kit, version, *OWN), ("aten", "metax", "cambricon"))) > 10


@pytest.mark.timeout(1200)
def test_every_signature(kit, build):
    for printed, (_, _, form) in zip(build(VERSIONS), VERSIONS.values(), strict=True):
        assert f"mha_varlen_fwd: the form {form!r}" in printed
    older = [version for version, (vendor, _, _) in VERSIONS.items() if version != vendor]
    assert min(in_parallel(lambda version: run_suite(kit, version, ["on_stand_in"], "and how_it_runs"), older)) == 10


def test_a_library_without_softcap_or_paged_prefill(kit, build):
    assert "calls with softcap will be refused" in build(["metax-2.5.3"])[0]
    assert run_suite(kit, "metax-2.5.3", OWN[0], "and (test_any_case or lacks or alibi)") >= 3


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (" generator mode", " generator fashion", "has fashion; describe it under"),
        (', value = "0"', "", "must have a `type` and a `value`"),
        ("window_right softcap return_softmax generator mode", "num_splits softcap return_softmax generator mode",
         "lacks window_right, which Rapt has to pass"),
    ],
)  # fmt: skip
def test_form_that_cannot_work(kit, tmp_path, monkeypatch, old, new, message):
    toml = shutil.copytree(kit.folder / "metax", tmp_path / "metax") / "vendor.toml"
    toml.write_text(toml.read_text().replace(old, new))
    monkeypatch.setenv("FLASH_ATTN_2_CUDA_SO", str(kit.lib / "libnovel.so"))
    with pytest.raises(SystemExit, match=message):
        main(["plugin", str(toml.parent), "--output", str(tmp_path / "plugin.so")])


def test_library_swapped_after_the_build(kit, build):
    build(["metax-base"])
    library, program = kit.lib / "libmetax-base.so", "import torch, rapt.cli; rapt.cli.main(['info'])"
    kept = library.replace(kit.folder / "kept")
    try:
        gone = run(sys.executable, "-c", program, **kit.running("metax-base"))
        shutil.copy(kit.lib / "libmetax.so", library)
        swapped = run(sys.executable, "-c", program, **kit.running("metax-base"))
    finally:
        kept.replace(library)
    assert "absent: metax: the vendor's library does not load" in gone
    assert "has changed since the plug-in was built: its mha_varlen_fwd is gone" in " ".join(swapped.split())
    assert "undefined symbol" not in swapped and "cpu: " in swapped


@pytest.mark.parametrize(
    ("source", "trouble", "found"),
    [
        ("void mha_fwd() {}", "no", ["nothing of that name"]),
        ("void mha_varlen_fwd(int) {}", "an unknown", ["mha_varlen_fwd(int)"]),
        (None, "an ambiguous", ["std::optional<at::Generator>)", "std::optional<at::Tensor>&, bool)"]),
    ],
)
def test_symbol_that_stops_the_build(kit, tmp_path, monkeypatch, source, trouble, found):
    library = tmp_path / "flash_attn_2_cuda.so"
    if source:
        (tmp_path / "library.cpp").write_text(source)
    inputs = [tmp_path / "library.cpp"] if source else [kit.folder / "metax.o", kit.folder / "metax-base.o"]
    run("c++", "-shared", "-fPIC", *inputs, "-o", library)
    monkeypatch.delenv("FLASH_ATTN_2_CUDA_SO", raising=False)
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(SystemExit) as stop:
        main(["plugin", "metax", "--output", str(tmp_path / "plugin.so")])
    listed, _, accepted = str(stop.value).partition("Accepted")
    assert f"{library} exports {trouble} mha_varlen_fwd" in listed and all(text in listed for text in found)
    assert "with s_aux: mha_varlen_fwd(at::Tensor&, " in accepted and "set FLASH_ATTN_2_CUDA_SO" in accepted
    assert not (tmp_path / "plugin.so").exists()


@pytest.mark.parametrize(
    ("vendor", "environment", "message"),
    [
        ("cambricon", {}, "Python finds no flash_attn_2_bang.* or set FLASH_ATTN_2_BANG_SO"),
        ("nvidia", {"FLASH_ATTN_2_CUDA_SO": "nowhere.so"}, "FLASH_ATTN_2_CUDA_SO is 'nowhere.so', which is no file"),
        ("nvidia", {"FLASH_ATTN_2_CUDA_SO": __file__}, "is no shared library"),
        ("ascend", {"ASCEND_HOME_PATH": "nowhere"}, "there is no folder nowhere; set ASCEND_HOME_PATH"),
        ("abacus", {}, "expected ascend, cambricon, metax, nvidia, or a folder"),
    ],
)
def test_nothing_to_build_against(monkeypatch, vendor, environment, message):
    monkeypatch.setattr(os, "environ", os.environ | environment)
    with pytest.raises(SystemExit, match=message):
        main(["plugin", vendor])


@needs_gpu
def test_nvidia_adapter_on_a_gpu(tmp_path):
    kit = Kit(tmp_path, on_cuda=True)
    kit.build("nvidia")
    parts = [["property"], ["on_stand_in"], [name for name in SUITE if name not in ("property", "on_stand_in")]]
    assert sum(in_parallel(lambda files: run_suite(kit, "nvidia", files), parts)) > 90
