"""The library signatures that this package was tested against, from `core-engine drift --record`."""

# mypy: ignore-errors
# ruff: noqa
# fmt: off
SIGNATURES = {
}
