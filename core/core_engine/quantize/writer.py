"""The writer's process. It runs in the scratch folder that `launch` made, beside transformers 4 or 5."""

import json
import logging
import sys
import traceback
from pathlib import Path
from typing import Any

from core_engine.contracts import features
from core_engine.contracts.errors import ConfigError, EngineError
from core_engine.contracts.quantization import QuantizationSpec, WriteJob
from core_engine.quantize.order import CHECKPOINT_FOLDER, ERROR_FILE, ORDER_FILE, Order
from core_engine.registry import discover


def write(order: Order, out: Path) -> None:
    registry = discover()
    method: Any = registry.load("quantization", order.method, capability=features.WRITE_CHECKPOINTS)
    if reasons := method.unsupported(spec=QuantizationSpec(settings={"bits": order.bits})):
        raise ConfigError(f"cannot write this checkpoint: {'; '.join(reasons)}")

    import torch
    from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoConfig, AutoModelForCausalLM

    from core_engine.loaders.files import ModelFiles
    from core_engine.loaders.tokenizer import read_tokenizer
    from core_engine.quantize.calibration import calibration_windows

    trust = {"trust_remote_code": order.trust_remote_code}
    config = AutoConfig.from_pretrained(order.model, **trust)
    if type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING and config.get_text_config() is not config:
        raise ConfigError(
            f"'{config.model_type}' is a vision-language model, which the writers cannot load\n"
            "  fix: use a published quantized checkpoint, or quantize on load with --quantization"
        )
    tokenizer = read_tokenizer(ModelFiles(order.model), **trust)
    with torch.device("meta"):
        parameters = AutoModelForCausalLM.from_config(config, **trust).parameters()
    calibration: list[list[int]] = []
    job = WriteJob(
        model=order.model,
        out=out,
        bits=order.bits,
        group_size=order.group_size,
        input_widths=sorted({parameter.shape[-1] for parameter in parameters if parameter.ndim > 1}),
        calibration=calibration,
        trust_remote_code=order.trust_remote_code,
    )
    if features.CALIBRATION in registry.descriptor("quantization", order.method).features:
        job.fitting_group_size()  # refuses a wrong one before the slow part
        calibration += calibration_windows(order, config.get_text_config(), tokenizer)
    method.write(job=job)


def explain(error: Exception, order: Order) -> str:
    if isinstance(error, EngineError):
        return str(error)
    frame = traceback.extract_tb(error.__traceback__)[-1]
    return (
        f"'{Path(order.model).name}' could not be quantized with {order.method}: {type(error).__name__}: {error}\n"
        f"  raised in {frame.filename}, line {frame.lineno}: {frame.line}"
    )


def main() -> int:
    logging.basicConfig(format="%(levelname)s: %(message)s")
    order = Order(**json.loads(Path(ORDER_FILE).read_text()))
    try:
        write(order, Path(CHECKPOINT_FOLDER).absolute())
    except KeyboardInterrupt:
        return 130
    except Exception as error:
        Path(ERROR_FILE).write_text(explain(error, order), encoding="utf-8")
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
