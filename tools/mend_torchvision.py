"""Lets PyPI's torchvision import beside a CPU build of torch. Qwen3.5 needs it, even for text.

Its C++ library needs torch's CUDA, so it does not load, and one module then fails to describe that
library's ops to torch.compile. Image processors use none of them, so that module is emptied.
"""

import importlib.metadata

if __name__ == "__main__":
    try:
        import torchvision  # noqa: F401
    except RuntimeError as error:
        if "torchvision::nms does not exist" not in str(error):
            raise
        package = importlib.metadata.distribution("torchvision")
        with open(str(package.locate_file("torchvision/_meta_registrations.py")), "w") as module:
            module.write("# Emptied by flagops' tools/mend_torchvision.py.\n")
