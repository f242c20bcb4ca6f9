import re
from pathlib import Path

import pytest
from rapt.generate.models import SUPPORTED

ROOT = Path(__file__).parent.parent


@pytest.mark.parametrize("page", ["README.md", "docs/lightning.md", "docs/providers.md"])
def test_samples_run(page):
    """Each sample ends in an assertion of its own."""
    samples = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    assert samples
    for sample in samples:
        exec(sample, {})


def test_every_supported_model_is_listed():
    page = (ROOT / "docs/cli.md").read_text()
    assert [name for name in SUPPORTED if f"`{name}`" not in page] == []
