"""Rewrite the snapshot, and list what that lets through."""

from tests.public_surface.changes import SNAPSHOT, breaking, commit, committed
from tests.public_surface.surface import current

surface = current()
for message in breaking(committed() if SNAPSHOT.exists() else surface, surface):
    print(message)
commit(surface)
