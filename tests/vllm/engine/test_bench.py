"""`flagops bench --model` on real engines."""

import functools
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

from local_vllm import PATIENCE
from tiny_engines import random_model

from flagops import cli
from flagops.bench import results


def test_two_engines_of_a_tiny_model(smollm, tmp_path, capsys):
    random_model("llama", vocab_size=49152).save_pretrained(tmp_path / "model")
    arguments = f"bench rms_norm --model {tmp_path}/model --batch 2 --tokens 4 --rounds 3"
    arguments += f" --json {tmp_path}/out --dtype float32 --quick"
    arguments += f" -- --tokenizer {smollm} --max-num-batched-tokens 256"
    arguments += " --num-gpu-blocks-override 64"
    assert cli.main(arguments.split()) == 0
    stock, ours = results.load(tmp_path / "out").engine["settings"]
    assert (stock["profile"]["calls"], ours["profile"]["calls"]) == ({}, {"rms_norm": 1})
    assert (stock["mode"], stock["replayed"], ours["mode"]) == ("eager", None, "recorded")
    assert ours["replayed"] == 1
    assert ours["equal"] == 1 and ours["divergence"] < 1e-5
    assert all(0 < first < whole for whole, first, _ in ours["runs"]["greedy, batch 2"])
    assert "Each later token" in capsys.readouterr().out


def test_a_failed_start_names_its_log(tmp_path, capsys):
    assert cli.main(["bench", "--model", str(tmp_path), "--", "--no-such-thing"]) == 2
    line = capsys.readouterr().err.splitlines()[-1]
    assert "the engine 'stock' failed: vLLM's arguments: unrecognized" in line
    assert "Traceback" in Path(re.search(r"its log: (.*)\)", line)[1]).read_text()


def test_ctrl_c_leaves_no_process(smollm):
    command = [sys.executable, "-m", "flagops", "bench", "--model", smollm]
    heed = functools.partial(signal.signal, signal.SIGINT, signal.SIG_DFL)  # a shell's job may not
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, preexec_fn=heed) as bench:
        assert any("flagops: starting" in line for line in bench.stderr)
        children = Path(f"/proc/{bench.pid}/task/{bench.pid}/children").read_text().split()
        bench.send_signal(signal.SIGINT)
        assert bench.wait(PATIENCE) == 130
    assert children and not any(os.path.exists(f"/proc/{child}") for child in children)
