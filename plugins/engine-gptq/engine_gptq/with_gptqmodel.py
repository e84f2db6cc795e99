"""Writes a checkpoint with gptqmodel."""

import os

from core_engine.plugin import LibraryCall, WriteJob

configure = LibraryCall(
    "gptqmodel.quantization.config:GPTQConfig", keywords=("bits", "group_size", "sym", "offload_to_disk")
)
load = LibraryCall("gptqmodel.models.auto:GPTQModel.load", positional=2, keywords=("trust_remote_code",))
quantize = LibraryCall("gptqmodel.models.base:BaseQModel.quantize", positional=2)
save = LibraryCall("gptqmodel.models.base:BaseQModel.save", positional=2)


def write_checkpoint(job: WriteJob) -> None:
    os.environ.setdefault("GPTQMODEL_DISABLE_PACK_EXT", "1")  # compiling its C++ packer takes longer than it saves
    if (os.cpu_count() or 1) <= 2:  # it would make a pool of one worker, and then demand two of it
        os.environ.setdefault("GPTQMODEL_CPU_WORKERS", "2")
    settings = configure(bits=job.bits, group_size=job.fitting_group_size(), sym=True, offload_to_disk=False)
    model = load(job.model, settings, trust_remote_code=job.trust_remote_code)
    quantize(model, [{"input_ids": list(window), "attention_mask": [1] * len(window)} for window in job.calibration])
    save(model, str(job.out))
