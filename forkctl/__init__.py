"""Keep a llama.cpp fork as a patch series, build it, and measure what is really faster."""

__version__ = "0.1.0"
