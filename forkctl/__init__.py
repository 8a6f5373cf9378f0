"""Keep a llama.cpp fork as a patch series, build it, and measure what is really faster."""

from forkctl import aliases

__version__ = "0.1.0"

aliases.install()
