"""Python runs this as it starts. The stand-in follows torch's import, so a process without torch pays nothing."""

import sys
from importlib.machinery import PathFinder


class AfterTorch:
    @staticmethod
    def find_spec(name, path, target=None):
        if name != "torch":
            return None
        spec = PathFinder.find_spec(name)
        load = spec.loader.exec_module

        def load_and_install(module):
            load(module)
            from tests.card.install import install

            install()

        spec.loader.exec_module = load_and_install
        return spec


sys.meta_path.insert(0, AfterTorch)
