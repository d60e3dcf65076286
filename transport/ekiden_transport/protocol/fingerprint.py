"""Everything beside the request that the bits of an answer depend on. Engines pair only if theirs are equal.

A fingerprint has three parts, which change for different reasons. It travels as one flat dictionary, so that any
version of Ekiden can compare it with its own.
"""

import hashlib

import msgspec
from msgspec import Struct
from msgspec.structs import asdict, fields


class Weights(Struct, frozen=True, kw_only=True):
    """Which model is served."""

    weights: str  # A digest of the tensors.
    model_config: str  # A digest of the model's settings.
    quantization: str


class CacheLayout(Struct, frozen=True, kw_only=True):
    """What the bytes of a KV block mean."""

    kv_dtype: str
    block_size: str


class Numerics(Struct, frozen=True, kw_only=True):
    """How the arithmetic is done: what is rounded, and the order of each sum."""

    backend: str  # With a CPU's arithmetic, or a GPU's architecture.
    gpu_fallbacks: str
    tensor_parallel_size: str
    rope_factors: str
    kernel_version: str  # The engine's declared `NUMERICS_VERSION`.
    logprobs_mode: str | None = None  # None for raw ones, so that those engines pair with releases that lack it.


class Fingerprint(Struct, frozen=True):
    """An engine's identity, in its three parts. No two parts have a field of the same name."""

    weights: Weights
    cache_layout: CacheLayout
    numerics: Numerics

    def flatten(self) -> dict[str, str]:
        """The form that `EngineInfo` and tickets carry."""
        flat = {name: value for part in asdict(self).values() for name, value in asdict(part).items()}
        return {name: value for name, value in flat.items() if value is not None}


_PART_OF_FIELD = {
    field.name: part.name.replace("_", " ") for part in fields(Fingerprint) for field in fields(part.type)
}


def fingerprint_digest(fingerprint: dict[str, str]) -> str:
    return hashlib.sha256(msgspec.json.encode(fingerprint, order="sorted")).hexdigest()


def system_fingerprint(fingerprint: dict[str, str]) -> str | None:
    """A flat fingerprint as replies carry it. None for another server's engines, of which nothing is known."""
    return f"fp_{fingerprint_digest(fingerprint)[:16]}" if fingerprint else None


def describe_difference(ours: dict[str, str], theirs: dict[str, str]) -> str:
    """Name each field in which two flat fingerprints differ, and its part. Empty if they are the same."""
    return "; ".join(
        f"they differ in {name} ({_PART_OF_FIELD.get(name, 'unknown part')}: {ours.get(name)} and {theirs.get(name)})"
        for name in ours | theirs
        if ours.get(name) != theirs.get(name)
    )
