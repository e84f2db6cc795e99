"""What an encoder adds to each token's embedding."""

from core_engine.contracts.model.spec import AddedEmbeddings
from core_engine.model.builder import Builder
from core_engine.model.program import Buffer


def add(build: Builder, part: AddedEmbeddings, embedded: Buffer) -> None:
    """The tables are small, so every rank holds all of them."""
    row = build.buffer("update", embedded.width)

    def look_up(module: str, count: int, ids: Buffer) -> None:
        weight = build.weights.tensor(f"{build.root}{module}.weight", (count, row.width), build.weights.dtype)
        build.add(build.kernels.embed, token_ids=ids, table=build.kernels.prepare_embedding(weight=weight), out=row)

    look_up(part.types, part.type_count, build.inputs.token_types)
    build.accumulate(row, embedded)
    look_up(part.positions, part.position_count, build.inputs.positions)
    build.layer_norm(part.norm, row, embedded)
