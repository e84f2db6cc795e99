"""Answers `import vllm` with this engine, in programs that `core-engine as-vllm` runs."""
