"""Tries the C compiler as Triton will, which builds a Python extension to launch kernels with.

This uses only the standard library, because the set-up script runs it before anything is installed.
"""

import ctypes
import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

_PROBE = "#include <Python.h>\nint probe(void) { return PY_MINOR_VERSION; }\n"


def find() -> str | None:
    named = os.environ.get("CC")
    return shutil.which("gcc") or shutil.which("clang") if named is None else shutil.which(named)


def why_unusable() -> str | None:
    """Say what stops this interpreter from building and loading an extension, and how to mend it."""
    version = f"{sys.version_info.major}.{sys.version_info.minor}"
    remedy = (
        f"On Debian and Ubuntu, run `apt install gcc libc6-dev python{version}-dev`, and on Red Hat "
        f"`dnf install gcc python{version}-devel`. CC names another compiler."
    )
    named, compiler = os.environ.get("CC"), find()
    if compiler is None:
        absent = "there is no gcc or clang on PATH" if named is None else f"CC is {named!r}, which is not a program"
        return f"Triton needs a C compiler to run kernels on a GPU, and {absent}. {remedy}"
    scheme = sysconfig.get_default_scheme()
    headers = sysconfig.get_path("include", "posix_prefix" if scheme == "posix_local" else scheme)  # Debian's is empty
    with tempfile.TemporaryDirectory(prefix="flashover-") as folder:
        source, library = Path(folder, "probe.c"), Path(folder, "probe.so")
        source.write_text(_PROBE)
        command = [compiler, str(source), "-shared", "-fPIC", f"-I{headers}", "-o", str(library)]
        built = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace")
        if built.returncode and not Path(headers, "Python.h").exists():
            return f"Triton needs Python's headers to run kernels on a GPU, and {headers} has no Python.h. {remedy}"
        if built.returncode:
            said = " ".join(built.stderr.split())[:300] or f"status {built.returncode}"
            return f"Triton needs a C compiler to run kernels on a GPU, and {compiler} fails ({said}). {remedy}"
        try:
            ctypes.CDLL(str(library))
        except OSError as error:
            return (
                f"Triton's launchers are loaded from {tempfile.gettempdir()}, where that fails ({error}). "
                "Point TMPDIR at a folder that is not mounted noexec."
            )
    return None
