import re
from pathlib import Path

ROOT = Path(__file__).parents[2]


def test_every_guarantee_names_tests_that_exist():
    tests = "".join(
        path.read_text()
        for pattern in ("*/*_test.cpp", "*/test_*.py")
        for path in ROOT.glob(f"tests/{pattern}")
    )
    page = (ROOT / "docs/guarantees.md").read_text().partition("## The fault campaign")[0]
    names = re.findall(r"`([^`]+)`", "".join(re.findall(r"(?m)^\| .* \| (`.*) \|$", page)))
    assert len(names) > 40
    assert [name for name in names if name not in tests] == []
