"""A runtime for LLM agents whose whole state is one SQLite file."""

import lazy_loader

# `__init__.pyi` lists the public names. Each is loaded on first use, so that `agentdb --help` pays
# for none of them.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
