"""The Triton programs.

Integers that change from step to step are marked `do_not_specialize`, so that serving never waits for the compiler.
Offsets into the cache, the weights and whole batches are 64 bits wide, since each can pass 2**31 elements.
No mask joins a scalar condition to a tensor's, which the interpreter of Triton 3.9 cannot do.
Triton gives annotations a meaning of its own, so only compile-time constants have one.
"""
