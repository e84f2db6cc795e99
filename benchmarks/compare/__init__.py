"""Times core-engine beside llama.cpp, OpenVINO and transformers. Start it with `run`."""
