"""Small distributions, written into a folder on sys.path as pip would leave them."""

import importlib
import shutil
import zipfile
from importlib import metadata as installed
from textwrap import dedent

from core_engine.config.args import EngineArgs
from core_engine.config.model import ModelDescription
from core_engine.contracts.loader import LoaderSpec
from core_engine.loaders.files import ModelFiles
from core_engine.plugin import PagedCache, TransformersSpec
from core_engine.registry import choose_backends, discover

BASES = {
    "loader": "from core_engine_builtin.loaders.hf import Transformers as Base",
    "architecture": "from core_engine_builtin.architectures.mistral import Mistral as Base",
    "attention": "from core_engine_builtin.reference.attention import ReferenceAttention as Base",
    "kernels": "from core_engine_builtin.reference.kernels import ReferenceKernels as Base",
    "worker": "from core_engine_builtin.cpu.worker import CpuWorker as Base",
    "executor": "from core_engine_builtin.executors.uni import UniExecutor as Base",
    "quantization": "class Base(QuantizationMethod):\n    def read(self, *, layer): return None",
}
SOUND = "class Backend(Base): pass"
ACME = 'Library(distribution="acme-kernels", module="acme", versions=">=1.0,<3", {})'


class Site:
    def __init__(self, folder):
        self.folder = folder

    def write(self, files):
        for name, text in files.items():
            (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
            (self.folder / name).write_text(dedent(text))
        importlib.invalidate_caches()
        installed.MetadataPathFinder().invalidate_caches()

    def distribution(self, name, files, version="1.0", entry_points="", requires=()):
        """It takes the place of an earlier release."""
        for earlier in self.folder.glob(f"{name.replace('-', '_')}-*.dist-info"):
            shutil.rmtree(earlier)
        info = f"{name.replace('-', '_')}-{version}.dist-info"
        metadata = f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n"
        metadata += "".join(f"Requires-Dist: {line}\n" for line in requires)
        about = {"METADATA": metadata, "entry_points.txt": entry_points, "RECORD": "".join(f"{f},,\n" for f in files)}
        self.write(files | {f"{info}/{file}": text for file, text in about.items()})

    def entry_point(self, name, source, files=(), requires=()):
        files = {f"demo_{name}/{file}": text for file, text in {"__init__.py": source, **dict(files)}.items()}
        entry_points = f"[core_engine.plugins]\n{name} = demo_{name}\n"
        self.distribution(f"demo-{name}", files, entry_points=entry_points, requires=requires)

    def plugin(
        self,
        name="mine",
        source=SOUND,
        *,
        kind="attention",
        files=(),
        libraries=(),
        options=(),
        named=None,
        requires=(),
        **described,
    ):
        """`source` is the implementation's module, in which `Base` is a working backend of that kind."""
        described = {
            "name": named or name,
            "implementation": f"demo_{name}.backend:Backend",
            "contract": "1.0",
        } | described
        if kind == "worker":
            described.setdefault("devices", ("cpu",))
        hook = f"""
            from core_engine.plugin import *
            @hookimpl
            def core_engine_{kind}():
                return [Descriptor(libraries=[{", ".join(libraries)}], options=[{", ".join(options)}], **{described!r})]
        """
        backend = f"from core_engine.plugin import *\n{BASES[kind]}\n{dedent(source)}"
        self.entry_point(name, hook, {"backend.py": backend, **dict(files)}, requires)

    def acme(self, source="def plan(indptr, kv_data_type=None): pass", version="1.0", files=(), name="acme-kernels"):
        self.distribution(name, {"acme/__init__.py": source, **dict(files)}, version)

    def acme_user(self, call='"acme:plan", keywords=("indptr", "kv_data_type")', library="", **described):
        self.plugin(source=f"call = LibraryCall({call})\n{SOUND}", libraries=[ACME.format(library)], **described)


def write_wheel(folder, name, version, files, requires=()):
    path = folder / f"{name}-{version}.whl"
    with zipfile.ZipFile(path, "w") as archive:
        for file, text in files.items():
            archive.writestr(file, dedent(text))
        headers = [f"Name: {name}", f"Version: {version}", *(f"Requires-Dist: {line}" for line in requires)]
        archive.writestr(f"{name}-{version}.dist-info/METADATA", "\n".join(headers))
    return path


def read(kind="attention", name="mine"):
    """What is found without importing."""
    registry = discover()
    return registry.checker.read(registry.find(kind, name))


def messages(report, level):
    return "\n".join(finding.message for finding in report.findings if finding.level == level)


def choose(*, window=None, sinks=False, quantization=None, on_load=False, **options):
    cache = PagedCache(heads=4, kv_heads=2, head_dim=16, scale=0.25, window=window, sinks=sinks)
    model = ModelDescription(
        loader="hf",
        loader_spec=LoaderSpec(files=ModelFiles("nowhere")),
        model_type="llama",
        architecture="transformers",
        spec=TransformersSpec(vocab_size=320, max_positions=512, caches=(cache, cache)),
        dtype="float32",
        eos_token_ids=frozenset(),
        quantization=quantization,
        quantization_settings={},
        quantize_on_load=on_load,
    )
    return choose_backends(discover(), EngineArgs(model="nowhere", **options), model)
