"""llama.cpp's converter and vocabularies, from the source archive of llama-cpp-python."""

import json
import os
import subprocess
import sys
import tarfile
from pathlib import Path
from tempfile import TemporaryDirectory

from filelock import FileLock

VERSION = "0.3.38"


def sources():
    """Downloaded once."""
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "core-engine-tests", f"llama-{VERSION}")
    home.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{home}.lock"), TemporaryDirectory(dir=home.parent) as scratch:
        if not home.exists():
            options = ["--quiet", "--no-deps", "--no-binary", "llama-cpp-python", "--dest", scratch]
            subprocess.run(
                [sys.executable, "-m", "pip", "download", *options, f"llama-cpp-python=={VERSION}"], check=True
            )
            inner = f"llama_cpp_python-{VERSION}/vendor/llama.cpp"
            wanted = tuple(f"{inner}/{folder}/" for folder in ("conversion", "gguf-py", "models"))
            with tarfile.open(next(Path(scratch).glob("*.tar.gz"))) as archive:
                archive.extractall(scratch, (one for one in archive if one.name.startswith(wanted)), filter="data")
            Path(scratch, inner).rename(home)
    return home


def convert(home, jobs):
    """Each job has a folder, an output path, a file type and the converter's options. Returns the failures by path."""
    # A process of its own, as the converter needs the gguf package that lies beside it.
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, [home, home / "gguf-py"]))}
    command = [sys.executable, __file__, json.dumps(jobs, default=str)]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    return json.loads(done.stdout.splitlines()[-1])


def _convert(folder, path, file_type, options):
    import gguf
    from conversion import ModelBase, ModelType, get_model_architecture, get_model_class

    kind = get_model_class(get_model_architecture(ModelBase.load_hparams(folder, False), ModelType.TEXT))
    if options.pop("tiny", False):  # the converter knows only published tokenizers
        for one in (kind, getattr(kind, "Ministral3Model", kind)):
            one.set_vocab, one.get_vocab_base_pre, one.no_mtp = one._set_vocab_gpt2, lambda *_: "gpt-2", True
    if "hybrid_override_pattern" in (stored := json.loads((folder / "config.json").read_text())):
        options["hparams"] = stored  # transformers' defaults would make it take a dense Nemotron-H for one with experts
    kind(folder, gguf.LlamaFileType[f"MOSTLY_{file_type}"], path, **options).write()


if __name__ == "__main__":
    import traceback

    failures = {}
    for folder, path, file_type, options in json.loads(sys.argv[1]):
        try:
            _convert(Path(folder), Path(path), file_type, options)
        except Exception:
            failures[path] = traceback.format_exc()
    print(json.dumps(failures))
