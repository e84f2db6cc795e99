"""Times core-engine beside llama.cpp. Start it with `run`."""
