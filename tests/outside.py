"""Other people's programs, installed apart from the environment that runs the tests."""

import site
import subprocess
import sysconfig
import venv
from importlib.metadata import version
from pathlib import Path


def environment_with(folder, packages):
    """Makes a virtual environment that also sees this one, and keeps its torch."""
    venv.create(folder)
    own = Path(sysconfig.get_path("purelib", vars={"base": folder}))
    (own / "outer.pth").write_text(f"import site; site.addsitedir({site.getsitepackages()[0]!r})\n")
    wanted = [*packages, f"torch=={version('torch')}", f"numpy=={version('numpy')}"]
    subprocess.run([folder / "bin/python", "-m", "pip", "install", "--quiet", *wanted], check=True)
    return folder
