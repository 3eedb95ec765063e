"""Keeps what compilers made from one run of the tests to the next, in `~/.cache/flashover-tests`.

A key must hold all that its result depends on. Only results are kept, never verdicts, so every test still reads what
the compiler made. The folder may be deleted at any time.
"""

import hashlib
import os
from importlib import metadata
from pathlib import Path

from flashover import kernels
from flashover.kernels.compile_cache import CompileCache, Entry

STORE = CompileCache(Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "flashover-tests"))


def remembered(key, make):
    """Return the bytes that `make` returns for this key, from an earlier call if there was one."""
    if (entry := STORE.get(repr(key))) is None:
        STORE.put(repr(key), entry := Entry("result", "host", "", {"result": make()}))
    return entry.files["result"]


def prune():
    STORE.prune(unused_for=30 * 86400, most_bytes=1 << 30)


def stand_behind_compile_caches():
    """In this process, fill a compile cache's misses from the store. Such a kernel counts as compiled.

    The engine's own keys cover a kernel's source, its constants and the compiler. The store's also cover the code that
    makes those keys and entries, and the exact release of each compiler.
    """
    sources = "compile_cache.py", "gpu/cache.py", "gpu/card.py", "cuda/nvrtc.py"
    digest = hashlib.sha256(b"".join(Path(kernels.__file__).parent.joinpath(name).read_bytes() for name in sources))
    releases = (path.name for path in Path(metadata.distribution("torch").locate_file("")).glob("*.dist-info"))
    prefix = repr((digest.hexdigest(), sorted(name for name in releases if "triton" in name or "nvrtc" in name)))
    get, put = CompileCache.get, CompileCache.put

    def get_or_copy(cache, key):
        if (entry := get(cache, key)) is None and (entry := get(STORE, prefix + key)) is not None:
            put(cache, key, entry)
        return entry

    def put_in_both(cache, key, entry):
        put(cache, key, entry)
        put(STORE, prefix + key, entry)

    CompileCache.get, CompileCache.put = get_or_copy, put_in_both
