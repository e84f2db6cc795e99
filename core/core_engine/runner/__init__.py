"""A step on one worker: buffers, capture, sampling and start-up checks."""
