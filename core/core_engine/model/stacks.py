"""A tensor that stacks a layer's experts, with the scales and biases that are stacked beside it."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from torch import Tensor

from core_engine.contracts.errors import ConfigError
from core_engine.model.checkpoint import Checkpoint


class Stack:
    """Each tensor is read once, as it is stored, for all the experts."""

    def __init__(self, checkpoint: Checkpoint, name: str) -> None:
        self._checkpoint = checkpoint
        self._tensors: dict[str, Tensor] = {}
        parent = name.rpartition(".")[0]
        nearby = (f"{parent}.{rest}" for rest in checkpoint.under(parent))
        self.names = {
            stored[len(name) + 1 :] or "weight": stored
            for stored in nearby
            if stored == name or stored.startswith((f"{name}.", f"{name}_"))
        }
        """Each tensor's whole name, by the part that `StoredExpert` calls it."""

    def slice(self, part: str, expert: int) -> Tensor:
        if part not in self._tensors:
            self._tensors[part] = self._checkpoint.read(self.names[part])
        tensor = self._tensors[part]
        if tensor.numel() == 1:
            return tensor
        if expert >= len(tensor):
            raise ConfigError(
                f"the tensor {self.names[part]} has shape {list(tensor.shape)}, and lacks expert {expert}"
            )
        return tensor[expert]


@dataclass(frozen=True, eq=False)
class ExpertTensors(Mapping[str, Tensor]):
    """One expert's slice of each, read when looked up."""

    stack: Stack
    expert: int

    def __getitem__(self, part: str) -> Tensor:
        return self.stack.slice(part, self.expert)

    def __contains__(self, part: object) -> bool:
        return part in self.stack.names

    def __iter__(self) -> Iterator[str]:
        return iter(self.stack.names)

    def __len__(self) -> int:
        return len(self.stack.names)
