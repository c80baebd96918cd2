import importlib.util
import re
import subprocess
import sys

import pytest

from tests.helpers.fixtures import ROOT


@pytest.mark.slow
@pytest.mark.skipif(importlib.util.find_spec("atheris") is None, reason="atheris is not installed.")
def test_fuzzer_gains_graph_coverage_without_failure(tmp_path):
    command = [sys.executable, "-m", "tests.images.fuzz_graph_decoder", tmp_path, "-seed=1", "-runs=1000"]
    process = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, errors="replace")
    assert process.returncode == 0, process.stderr[-2000:]
    coverage_counts = [int(count) for count in re.findall(r"cov: (\d+)", process.stderr)]
    assert coverage_counts[-1] > coverage_counts[0]
