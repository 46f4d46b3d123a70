"""The far end of `child.started`. It imports only the standard library."""

import pickle
import pkgutil
import runpy
import sys
import traceback
from multiprocessing.connection import Connection
from types import SimpleNamespace


def serve(name: str, descriptor: str) -> None:
    parent, is_file = Connection(int(descriptor)), name.endswith(".py")
    worker = SimpleNamespace(**runpy.run_path(name)) if is_file else pkgutil.resolve_name(name)()
    while True:
        function, arguments = parent.recv()
        try:
            # Not send(), which would put a tensor in memory that only a fork's parent can reach.
            parent.send_bytes(pickle.dumps((getattr(worker, function)(*arguments), None)))
        except Exception as error:
            traceback.print_exc()  # into the log, before the parent ends this process
            sys.stderr.flush()
            parent.send((None, str(error) or type(error).__name__))
