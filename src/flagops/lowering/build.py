"""Compiles C into shared libraries, through a disk cache that processes and hosts can share."""

from __future__ import annotations

import atexit
import contextlib
import ctypes
import functools
import hashlib
import os
import platform
import re
import shlex
import shutil
import stat
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path

from flagops.errors import UnsupportedError
from flagops.files import expanded
from flagops.lowering import LoweringError
from flagops.lowering.layout import STRIP

C_DIRECTORY = Path(__file__).parent / "c"

# No -ffast-math: infinities and NaN carry meaning. -fwrapv: integers wrap, as in Triton.
_FLAGS = (
    *("-O2", "-std=gnu11", "-shared", "-fPIC", "-fwrapv", "-fno-strict-aliasing", "-w"),
    *("-fno-math-errno", "-fno-trapping-math", "-ffp-contract=fast", "-fno-stack-protector"),
)
_NATIVE_FLAGS = {"x86_64": ("-march=native",), "aarch64": ("-mcpu=native",)}
_DIGEST_BYTES = 32
_ENTRY = re.compile(r".*-[0-9a-f]{24}\.so")
_KEPT_BYTES = 1 << 30


class BuildError(LoweringError):
    """The cause may pass, as a full disk does."""


def _words(variable: str) -> tuple[str, ...]:
    try:
        return tuple(shlex.split(os.environ.get(variable, "")))
    except ValueError as error:
        raise UnsupportedError(f"cannot read {variable}={os.environ[variable]}: {error}") from None


@functools.cache
def _command() -> tuple[str, ...]:
    chosen, target = _words("CC"), _words("FLAGOPS_CFLAGS")
    if "FLAGOPS_CFLAGS" not in os.environ:
        target = _NATIVE_FLAGS.get(platform.machine(), ())
    for program in chosen[:1] or ("cc", "gcc", "clang"):
        if path := shutil.which(program):
            return (path, *chosen[1:], *_FLAGS, *target)
    tried = f"CC={shlex.join(chosen)}" if chosen else "cc, gcc or clang"
    raise UnsupportedError(f"CPU kernels need a C compiler, and {tried} was not found")


def _compile(*arguments: str) -> str:
    try:
        done = subprocess.run([*_command(), *arguments], capture_output=True, errors="replace")
    except OSError as error:
        raise BuildError(f"cannot start the C compiler: {error}") from None
    if done.returncode:
        raise BuildError(f"the C compiler {_command()[0]} failed: {done.stderr[:1000].strip()}")
    return done.stdout


@functools.cache
def toolchain_digest() -> bytes:
    """Covers the lowering, the flags, and the compiler's macros (its version, CPU features)."""
    digest = hashlib.sha256(repr(_command()).encode())
    digest.update("".join(sorted(_compile("-E", "-dM", "-xc", os.devnull).splitlines())).encode())
    for path in sorted(Path(__file__).parent.rglob("*")):
        if path.suffix in (".py", ".c", ".h"):
            digest.update(path.read_bytes())
    return digest.digest()


def _is_private(status: os.stat_result) -> bool:
    """Whether no other user can write it. Whoever can write a library can run code as this user."""
    return status.st_uid == os.geteuid() and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)


def _require_private(directory: Path) -> None:
    directory.mkdir(0o755, parents=True, exist_ok=True)
    if not _is_private(directory.lstat()):
        raise PermissionError(f"other users can write to {directory}")


@functools.cache
def cache_directory() -> Path:
    """The cache folder; this user's part of a shared one; or else a temporary one."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "flagops")
    try:
        directory = expanded(os.environ.get("FLAGOPS_CACHE_DIR") or default)
        directory.mkdir(0o755, parents=True, exist_ok=True)
        directory = directory.resolve()
        if not _is_private(directory.stat()):
            _require_private(directory := directory / f"user-{os.geteuid()}")
        tempfile.TemporaryFile(dir=directory).close()
    except OSError:
        directory, owner = Path(tempfile.mkdtemp(prefix="flagops-")), os.getpid()
        atexit.register(lambda: shutil.rmtree(directory, True) if os.getpid() == owner else None)
    return directory


def _is_intact(path: Path) -> bool:
    """Loading a truncated library can kill the process, so each ends with its own checksum."""
    try:
        if not (_is_private(path.parent.lstat()) and _is_private(path.lstat())):
            return False
        os.utime(path)  # `prune` goes by this, and so spares what is about to be loaded
        content = path.read_bytes()
    except OSError:
        return False
    return hashlib.sha256(content[:-_DIGEST_BYTES]).digest() == content[-_DIGEST_BYTES:]


@functools.cache
def prune(directory: Path) -> None:
    """Removes the least recently used entries. Age alone is no reason: an image may hold them."""
    entries = []
    for library in directory.iterdir():
        if _ENTRY.fullmatch(library.name):
            with contextlib.suppress(OSError):  # another process is pruning too
                status, code = library.stat(), library.with_suffix(".c").stat()
                entries.append((status.st_mtime, status.st_size + code.st_size, library))
    total = 0
    for used, size, library in sorted(entries, reverse=True):
        total += size
        if total > _KEPT_BYTES:
            with contextlib.suppress(OSError):
                if library.stat().st_mtime == used:
                    library.unlink()
                    library.with_suffix(".c").unlink()


def library_path(name: str, identity: str, source: Callable[[], str], *link: str) -> Path:
    """The library for `identity`, built from `source()` unless the cache has it."""
    digest = hashlib.sha256(toolchain_digest() + repr((identity, link)).encode()).hexdigest()
    path = cache_directory() / f"{name}-{digest[:24]}.so"
    if _is_intact(path):
        return path
    try:
        _build(path, source(), link)
    except OSError as error:
        raise BuildError(f"cannot write {name} to {path.parent}: {error}") from None
    return path


def _build(path: Path, source: str, link: tuple[str, ...]) -> None:
    _require_private(path.parent)
    prune(path.parent)
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".build-") as work:
        code, library = Path(work, "kernel.c"), Path(work, "kernel.so")
        code.write_text(source, encoding="utf-8", errors="replace")
        _compile(f"-I{C_DIRECTORY}", f"-DSTRIP={STRIP}", str(code), "-o", str(library), *link)
        content = library.read_bytes()
        library.write_bytes(content + hashlib.sha256(content).digest())
        library.chmod(0o755)
        os.replace(code, path.with_suffix(".c"))
        os.replace(library, path)


def load(path: Path, mode: int = ctypes.DEFAULT_MODE) -> ctypes.CDLL:
    try:
        return ctypes.CDLL(str(path), mode)
    except OSError as error:  # as from a folder that is mounted noexec
        raise BuildError(f"cannot load a compiled library: {error}") from None


def support_library(name: str) -> ctypes.CDLL:
    """One of the fixed C files, built and loaded so that kernels can call it."""
    path = library_path(name, name, (C_DIRECTORY / f"{name}.c").read_text)
    return load(path, ctypes.RTLD_GLOBAL)
