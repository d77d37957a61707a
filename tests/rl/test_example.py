import os
import re
import subprocess
import sys

import pytest

from tools.daemon import BIN, ROOT, clean_environment


@pytest.mark.slow
def test_the_reward_rises_and_each_prompt_counts_once_through_kills_and_a_rollback():
    environment = clean_environment() | {"PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}"}
    command = [sys.executable, ROOT / "examples/async_rl.py"]
    output = subprocess.check_output(command, env=environment, text=True)
    assert output.count("is killed") == 4
    assert "rolled the job back" in output
    assert "trained on 480 of 480 prompts, once each" in output
    before, after = map(float, re.search(r"from (\S+) to (\S+)", output).groups())
    assert before < 0.3
    assert after > 0.7
