"""Where LoRA adapters enter a model, and the slots on the device that hold them."""

from collections.abc import Sequence

import torch

from core_engine.config.setup import ModelSetup
from core_engine.contracts.kernels import LowRankUpdates
from core_engine.contracts.step import AdapterWeights
from core_engine.model.matrix import Origin


class AdapterSites:
    def __init__(self, setup: ModelSetup, device: str) -> None:
        self._slots, self._max_rank = setup.adapter_slots, setup.max_adapter_rank
        self._dtype, self._device = getattr(torch, setup.model.dtype), device
        self._sites: list[tuple[Sequence[Origin], LowRankUpdates]] = []

    def add(self, parts: Sequence[Origin]) -> LowRankUpdates:
        """For a product whose outputs are those of these parts, side by side."""
        widths = tuple(len(part.rows) for part in parts)
        # Left unwritten, so that on a CPU only the ranks that are used take memory.
        down = torch.empty(
            self._slots, len(parts), self._max_rank, len(parts[0].columns), dtype=self._dtype, device=self._device
        )
        updates = LowRankUpdates(
            down=down,
            up=down.new_empty(self._slots, self._max_rank, sum(widths)),
            ranks=down.new_zeros(self._slots, len(parts), dtype=torch.int32),
            widths=widths,
        )
        self._sites.append((parts, updates))
        return updates

    def targets(self) -> dict[str, tuple[int, int]]:
        """The modules that an adapter may change, with their shapes."""
        return {part.module: part.shape for parts, _ in self._sites for part in parts}

    def load(self, slot: int, adapter: AdapterWeights) -> None:
        """Each part gets the share of the factors that it has of its module's weight."""
        for parts, updates in self._sites:
            ranks, ups = [0] * len(parts), updates.up[slot - 1].split(updates.widths, dim=1)
            for number, part in enumerate(parts):
                if part.module in adapter:
                    down, up = adapter[part.module]
                    ranks[number] = rank = len(down)
                    updates.down[slot - 1, number, :rank] = torch.tensor(
                        down[:, part.columns.start : part.columns.stop]
                    )
                    ups[number][:rank] = torch.tensor(up[part.rows].T)
            updates.ranks[slot - 1] = torch.tensor(ranks)
