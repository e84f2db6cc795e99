"""One tiny Llama, with any key or tensor changed."""

import gguf
from engine_gguf import samples


def write_llama(path, kind="Q8_0", *, keys=None, edit=lambda writer: None, architecture="llama", parts=0):
    """A key whose value is None is left out."""
    path.parent.mkdir(parents=True, exist_ok=True)
    writer = gguf.GGUFWriter(path, architecture, split_max_tensors=parts)
    samples.add_keys(writer)
    samples.add_tensors(writer, gguf.GGMLQuantizationType[kind])
    for key, value in (keys or {}).items():
        writer.kv_data[0].pop(key, None)
        if value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    edit(writer)
    samples.write(writer)
    return path
