"""A checkpoint's tensors by name, read one at a time into memory of their own."""

from bisect import bisect_left
from collections.abc import Callable, Iterator, Mapping

from torch import Tensor
from tqdm.auto import tqdm

from core_engine.contracts.errors import ConfigError
from core_engine.contracts.loader import StoredTensors


class Checkpoint:
    def __init__(self, stored: StoredTensors, source: str, *, show_progress: bool) -> None:
        self.source, self.cost = source, stored.cost
        self._homes = dict(stored.readers)
        self._names = sorted(self._homes)
        self.accounted: set[str] = set()
        """The tensors that were read, or that a quantization method chose not to read."""
        self._size = size = stored.nbytes
        hidden = None if show_progress else True  # None draws only on a terminal
        self._progress = tqdm(desc="Loading weights", total=size, unit="B", unit_scale=True, disable=hidden)

    def __enter__(self) -> "Checkpoint":
        return self

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        if failure is None:
            self._progress.update(self._size - self._progress.n)
        self._progress.close()
        self._homes.clear()

    def __contains__(self, name: str) -> bool:
        return name in self._homes

    def read(self, name: str) -> Tensor:
        if name not in self._homes:
            raise ConfigError(f"the tensor {name} is missing from '{self.source}', whose config.json calls for it")
        self.accounted.add(name)
        tensor = self._homes[name]()
        self._progress.update(min(tensor.nbytes, self._size - self._progress.n))
        return tensor

    def unaccounted(self) -> list[str]:
        return [name for name in self._names if name not in self.accounted]

    def rename(self, renamed: Callable[[str], str]) -> None:
        self._homes = {renamed(name): home for name, home in self._homes.items()}
        self._names = sorted(self._homes)

    def share(self, first: str, second: str) -> None:
        """The two names are of one tensor, which may be stored under either."""
        if home := self._homes.get(first) or self._homes.get(second):
            self._homes = {first: home, second: home} | self._homes
            self._names = sorted(self._homes)
            self.accounted |= {first, second}

    def under(self, module: str) -> list[str]:
        """The rest of the name of each tensor in `module`."""
        start, stop = bisect_left(self._names, module + "."), bisect_left(self._names, module + "/")  # "/" follows "."
        return [name[len(module) + 1 :] for name in self._names[start:stop]]

    def find(self, *spellings: str) -> str:
        """The first spelling of a module or tensor that this checkpoint uses, or else the first of all."""
        return next((name for name in spellings if name in self or self.under(name)), spellings[0])


class ModuleTensors(Mapping[str, Tensor]):
    """One module's tensors, read when looked up."""

    def __init__(self, checkpoint: Checkpoint, module: str) -> None:
        self._checkpoint, self._module = checkpoint, module
        self._names = checkpoint.under(module)

    def __getitem__(self, name: str) -> Tensor:
        if name not in self._names:
            raise KeyError(name)
        return self._checkpoint.read(f"{self._module}.{name}")

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)
