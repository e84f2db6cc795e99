"""Names for `Descriptor.features`."""

# loader: a model may be one of a folder's files, or a tag after a colon
SELECTOR = "selector"

# attention
SLIDING_WINDOW = "sliding_window"
SOFT_CAP = "soft_cap"
SINKS = "sinks"
BIDIRECTIONAL = "bidirectional"
INT8_CACHE = "int8_kv_cache"
FP8_CACHE = "fp8_kv_cache"

# kernels
PACKED_WEIGHTS = "packed_weights"
# The forms of `PackedWeight`. Kernels that lack one get the same numbers in a larger form.
FIVE_AND_SIX_BITS = "five_and_six_bits"
FLOAT_CODES = "float_codes"
FLOAT_OFFSETS = "float_offsets"
BYTE_SCALES = "byte_scales"
TWO_LEVEL_SCALES = "two_level_scales"
PACKED_EMBEDDINGS = "packed_embeddings"
PACKED_FORMS = (FIVE_AND_SIX_BITS, FLOAT_CODES, FLOAT_OFFSETS, BYTE_SCALES, TWO_LEVEL_SCALES, PACKED_EMBEDDINGS)
# `sample` is called on the host too, where the core would otherwise draw with NumPy.
HOST_SAMPLING = "host_sampling"

# attention and kernels: every operation can be recorded by the worker whose `Capture.feature` this is
CUDA_GRAPH = "cuda_graph"

# attention and kernels: a row's result has the same bits whatever other rows a call has, and on any threads
SAME_BITS = "same_bits"

# quantization
QUANTIZE_ON_LOAD = "quantize_on_load"
WRITE_CHECKPOINTS = "write_checkpoints"
CALIBRATION = "calibration"

# worker and executor
TENSOR_PARALLEL = "tensor_parallel"

# executor
DATA_PARALLEL = "data_parallel"
OWN_PROCESSES = "own_processes"
REMOTE_DEVICES = "remote_devices"
