"""Names for `Descriptor.features`."""

# attention
SLIDING_WINDOW = "sliding_window"
SOFT_CAP = "soft_cap"
SINKS = "sinks"

# kernels
PACKED_WEIGHTS = "packed_weights"

# attention and kernels: every operation can be recorded by the worker whose `Capture.feature` this is
CUDA_GRAPH = "cuda_graph"

# quantization
QUANTIZE_ON_LOAD = "quantize_on_load"
WRITE_CHECKPOINTS = "write_checkpoints"
CALIBRATION = "calibration"

# worker and executor
TENSOR_PARALLEL = "tensor_parallel"

# executor
DATA_PARALLEL = "data_parallel"
