"""The conformance kit: what `core-engine check` runs, for a plugin's own tests."""

from core_engine.testing.kit import assert_conforms, check
from core_engine.testing.report import Report, Result

__all__ = ["Report", "Result", "assert_conforms", "check"]
