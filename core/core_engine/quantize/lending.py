"""Lets another environment import the writer, without showing it this one's torch or transformers."""

from importlib import metadata
from importlib.util import find_spec
from pathlib import Path

from core_engine.contracts.errors import PluginError
from core_engine.registry.report import CORE_DISTRIBUTION, Plugin


def lend(plugin: Plugin, folder: Path) -> None:
    """Fill a folder for PYTHONPATH with the core, pluggy and one plugin, all of which are plain Python."""
    folder.mkdir()
    targets = ("core_engine", "pluggy", plugin.origin.target, plugin.descriptor.implementation)
    for name in {target.partition(":")[0].partition(".")[0] for target in targets}:
        spec = find_spec(name)
        if spec is None or spec.origin is None:
            raise PluginError(f"{plugin} cannot run in another environment: {name} is not an ordinary package")
        source = Path(spec.origin).parent if spec.submodule_search_locations else Path(spec.origin)
        (folder / source.name).symlink_to(source)
    for distribution in {CORE_DISTRIBUTION, "pluggy", plugin.origin.distribution}:
        version = metadata.version(distribution)
        record = folder / f"{distribution.replace('-', '_')}-{version}.dist-info"
        record.mkdir()
        (record / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {distribution}\nVersion: {version}\n")
        if distribution == plugin.origin.distribution:
            (record / "entry_points.txt").write_text(
                metadata.distribution(distribution).read_text("entry_points.txt") or ""
            )
