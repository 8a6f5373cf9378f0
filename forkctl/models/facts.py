"""What a run stores of a model. A new field needs a default, so that earlier runs still open."""

import pydantic


class ModelFacts(pydantic.BaseModel, frozen=True):
    path: str
    fingerprint: str
    synthetic: bool
    size_bytes: int
    parameters: int
    description: str
    """Such as `llama, Q8_0`."""
