"""Downloading a release's archive from wherever pip is configured to look.

`pip download` would run a source archive's setup.py, so pip is asked only for the links and its HTTP session. It has
no public interface for either.
"""

from pathlib import Path
from typing import Any

from packaging.version import Version


class Index:
    def __init__(self, folder: Path) -> None:
        from pip._internal.commands import create_command  # not every environment has pip, and --offline needs none

        self._folder = folder
        command: Any = create_command("index")
        options, _ = command.parse_args([])
        self._session = command._build_session(options)
        self._finder = command._build_package_finder(options, self._session, ignore_requires_python=True)

    def links(self, distribution: str) -> dict[Version, Any]:
        """For each release, a wheel for this machine if there is one, or else its source archive."""
        candidates = sorted(self._finder.find_all_candidates(distribution), key=lambda found: found.link.is_wheel)
        return {Version(str(found.version)): found.link for found in candidates if not found.link.is_yanked}

    def download(self, link: Any) -> Path:
        if link.is_file:
            return Path(link.file_path)
        path = self._folder / Path(link.filename).name
        if not path.exists():
            partial = path.with_name(f"{path.name}.part")
            with self._session.get(link.url_without_fragment, stream=True) as response, partial.open("wb") as file:
                response.raise_for_status()
                file.writelines(response.iter_content(2**20))
            partial.rename(path)
        return path
