"""A backend on its device beside `reference` on the host. The conformance kit and the self-test choose the sizes."""
