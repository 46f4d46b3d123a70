"""Seconds from `vllm serve` to its first reply, cold then warm, and the rate of a streamed reply.

Other arguments go to the server. Run it with the Python of the vLLM to be measured.
"""

import argparse
import os
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import httpx

CACHES = ("FLAGOPS_CACHE_DIR", "TRITON_CACHE_DIR", "VLLM_CACHE_ROOT", "TORCHINDUCTOR_CACHE_DIR")
DEFAULTS = {
    **{"FLAGOPS_ENABLE": "1", "VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1"},
    **{"VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"},
}
TOKENS = 128


def arrivals(port: int, tokens: int) -> list[float]:
    body = {"prompt": "Once upon a time", "max_tokens": tokens, "ignore_eos": True, "stream": True}
    url = f"http://127.0.0.1:{port}/v1/completions"
    with httpx.stream("POST", url, json=body, timeout=None, trust_env=False) as reply:
        lines = reply.raise_for_status().iter_lines()
        return [time.monotonic() for line in lines if line.startswith("data: {")]


def measure(arguments: list[str], caches: Path) -> str:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    variables = DEFAULTS | dict(os.environ) | {name: str(caches / name) for name in CACHES}
    command = [str(Path(sys.executable).with_name("vllm")), "serve", *arguments]
    command += ["--host", "127.0.0.1", "--port", str(port)]
    started = time.monotonic()
    with subprocess.Popen(command, env=variables, stdout=sys.stderr) as server:
        try:
            while server.poll() is None:
                with socket.socket() as probe:
                    if probe.connect_ex(("127.0.0.1", port)) == 0:
                        break
                time.sleep(0.1)
            seconds = arrivals(port, 4)[-1] - started
            times = arrivals(port, TOKENS)
        finally:
            server.terminate()
    rate = (TOKENS - 1) / (times[-1] - times[0])
    return f"first reply after {seconds:.1f} s, then {rate:.1f} tokens/s"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--caches", type=Path, help="start once, with the caches in this folder")
    options, others = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as empty:
        for name in [options.caches] if options.caches else ["cold", "warm"]:
            result = measure([options.model, *others], options.caches or Path(empty))
            print(f"{name}: {result}", flush=True)


if __name__ == "__main__":
    main()
