"""Triton's programs become launches on the card, which its interpreter then runs."""

import os
from dataclasses import replace
from functools import partial
from types import SimpleNamespace
from unittest import mock

import torch

from tests.card.fault import Fault
from tests.card.memory import block_of, tensors_in
from tests.card.state import CARD

LARGEST_GRID = (2**31 - 1, 65535, 65535)


def install():
    # The variable is not left set, or the triton plugin would describe itself as it does for the host.
    with mock.patch.dict(os.environ, TRITON_INTERPRET="1"):
        from triton import knobs
        from triton.runtime import interpreter

        knobs.runtime.interpret = True
    from tests.card.compilations import note_launch

    _hurry(interpreter)
    interpret = interpreter.InterpretedFunction.run

    def execute(program, grid, *args, **kwargs):
        if CARD.computing:
            interpret(program, *args, grid=grid, warmup=False, **kwargs)

    def run(program, *args, grid, warmup, **kwargs):
        with torch._C.DisableTorchFunction():
            _check(program.__name__, grid, tensors_in((args, kwargs)))
            note_launch(program, args, kwargs)
            if not warmup:
                CARD.launch(partial(execute, program, grid), *args, **kwargs)

    interpreter.InterpretedFunction.run = run


def _check(name, grid, operands):
    if not all(map(block_of, operands)):
        raise Fault(f"the program {name} was given a tensor on the wrong device")
    if not callable(grid) and any(size > most for size, most in zip(grid, LARGEST_GRID, strict=False)):
        raise Fault(f"the program {name} was launched on a grid of {grid}, which no card takes")


def _hurry(interpreter):
    """It spends most of its time on patching the language anew for each call, and on assertions that are off."""
    patch, patched = interpreter._patch_lang, set()

    def patch_once(function):
        if function.__module__ not in patched:
            patched.add(function.__module__)
            patch(function)
        return SimpleNamespace(restore=lambda: None)

    interpreter._patch_lang = patch_once
    builder = interpreter.interpreter_builder
    builder.options = replace(builder.options, sanitize_overflow=False)
