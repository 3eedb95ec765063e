"""Spares Triton's interpreter the work that changes no result, which is half of its time."""

import functools
from dataclasses import replace
from importlib import metadata


def hasten():
    """This reaches into one release's private names, so any other is left as it is."""
    if not any(each.version.startswith("3.6.") for each in metadata.distributions(name="triton")):
        return
    from triton.runtime import interpreter

    # It repeats integer arithmetic in 64 bits to find overflows, and drops the answer unless it is debugging.
    builder = interpreter.interpreter_builder
    builder.options = replace(builder.options, sanitize_overflow=builder.options.debug)

    # It redirects the language at each call inside a kernel, though that holds until the launch ends.
    redirect, launch, redirected = interpreter._patch_lang, interpreter.GridExecutor.__call__, set()

    def redirect_once(function):
        if function.__module__ in redirected:
            return None
        redirected.add(function.__module__)
        return redirect(function)

    def launch_afresh(*args, **kwargs):
        redirected.clear()
        return launch(*args, **kwargs)

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = redirect_once, launch_afresh

    # It builds its table of types at each look-up. Those of blocks and pointers cannot be hashed.
    look_up = interpreter._get_np_dtype
    remembered = functools.cache(look_up)
    interpreter._get_np_dtype = lambda kind: (remembered if kind.__hash__ else look_up)(kind)
