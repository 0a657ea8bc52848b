"""The commands of docs/layout.md, and what that page says of their result."""

import os
import re
import subprocess
import sys
from pathlib import Path

PAGE = Path(__file__).parents[2] / "docs" / "layout.md"


def test_twelve_receivers_have_under_half_the_error_of_six(tmp_path):
    script = "".join(re.findall(r"```sh\n(.*?)```", PAGE.read_text(), re.DOTALL))
    env = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    shell = subprocess.run(
        ["bash", "-e", "-c", script],
        cwd=tmp_path,
        env=env,
        capture_output=True,
        text=True,
        check=False,
    )
    assert shell.returncode == 0, shell.stderr
    error_m = dict(re.findall(r"^bundle-(\d+) +(\d\.\d+) ", shell.stdout, re.MULTILINE))
    assert float(error_m["12"]) < float(error_m["6"]) / 2
    assert len(list(tmp_path.glob("report-*.html"))) == 2
