"""The interpreter compiles nothing. This tells Triton's hook of each launch that would have compiled on a card."""

from functools import cache

from triton import knobs
from triton.backends.compiler import GPUTarget
from triton.compiler import make_backend
from triton.runtime.jit import JITFunction, create_function_from_signature


def note_launch(program, args, kwargs):
    bind, compiled = _compiler_of(program)
    _, specialization, options = bind(*args, **kwargs)
    if (variant := f"{program.__name__}{specialization}{options}") not in compiled:
        compiled.add(variant)
        if hook := knobs.runtime.jit_post_compile_hook:
            hook(repr=variant)


@cache
def _compiler_of(program):
    function, backend = JITFunction(program.fn, **program.kwargs), make_backend(GPUTarget("cuda", 75, 32))
    return create_function_from_signature(function.signature, function.params, backend), set()
