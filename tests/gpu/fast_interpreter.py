"""Makes Triton's interpreter about four times faster, by skipping work that changes no result."""

from dataclasses import replace

from triton.runtime.interpreter import InterpretedFunction, interpreter_builder


def install():
    # The interpreter checks each integer operation for overflow, and then discards the verdict.
    interpreter_builder.options = replace(interpreter_builder.options, sanitize_overflow=False)

    # It also patches all of triton.language in each call of a helper function, although the
    # patches last until the launch ends.
    patched_modules = set()
    launch = InterpretedFunction.run
    patch_and_call = InterpretedFunction.__call__

    def run(kernel, *args, **kwargs):
        patched_modules.clear()
        return launch(kernel, *args, **kwargs)

    def call(helper, *args, **kwargs):
        if helper.fn.__module__ in patched_modules:
            return helper.rewrite()(*args, **kwargs)
        patched_modules.add(helper.fn.__module__)
        return patch_and_call(helper, *args, **kwargs)

    InterpretedFunction.run = run
    InterpretedFunction.__call__ = call
