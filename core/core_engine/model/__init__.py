"""What runs on a worker: decoders, checkpoint loading, sampling."""
