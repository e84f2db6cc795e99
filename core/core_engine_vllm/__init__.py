"""Answers `import vllm` under `core-engine as-vllm`."""
