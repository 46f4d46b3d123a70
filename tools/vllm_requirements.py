"""Prints what the installed vLLM wheel requires, less the packages that need a GPU."""

import importlib.metadata
import re

_LEFT_OUT = re.compile(
    r"(torch|torchaudio|torchvision|torchcodec|pynvvideocodec|flashinfer-[\w-]+|apache-tvm-ffi"
    r"|tilelang|nvidia-[\w-]+|nvtx|fastsafetensors|instanttensor|quack-kernels|tokenspeed-mla"
    r"|humming-kernels)(?![\w-])",
    re.IGNORECASE,
)

if __name__ == "__main__":
    for requirement in importlib.metadata.requires("vllm") or ():
        if "extra ==" not in requirement and not _LEFT_OUT.match(requirement):
            print(requirement)
