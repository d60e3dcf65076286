"""Chooses one model among the GGUF files of a repository, by the name of its quantization."""

import re
from collections.abc import Iterable
from pathlib import PurePosixPath

from ekiden_engine.checkpoint.gguf.model import part_names
from ekiden_transport.errors import StartupError

_DEFAULT_QUANTS = ("Q4_K_M", "Q8_0")
# Vision towers, draft heads and calibration data. A model that was made with an imatrix may also have that word.
_COMPANION = re.compile(r"mmproj|^(mtp|dflash|dspark|eagle3)-|^imatrix|imatrix\.gguf$", re.IGNORECASE)
_QUANT = re.compile(r"(?<![a-z0-9])(?:UD-)?(?:[IT]?Q\d\w*|B?FP?(?:16|32)|[MN][XV]FP4\w*)(?!\w)", re.IGNORECASE)
_MAX_SHOWN = 40


def list_models(files: Iterable[str]) -> list[str]:
    """The first file of each GGUF model, shortest first."""
    models = (
        file
        for file in files
        if file.lower().endswith(".gguf") and file == part_names(file)[0] and not _is_companion(file)
    )
    return sorted(models, key=lambda file: (len(file), file))


def choose_model(repository: str, files: Iterable[str], quant: str | None) -> str:
    """The first file of the model that `quant` names, or of the default one.

    Of several matches it is the shortest with exactly that name, so that Q4_K_M is not taken for UD-Q4_K_M.
    """
    models = list_models(files)
    if not models:
        raise StartupError(f"{repository} has no GGUF model; leave out :{quant}, or choose a repository that has one")
    for wanted in (quant,) if quant else _DEFAULT_QUANTS:
        # A whole word: F16 is not in BF16, nor Q6_K in Q6_K_L.
        word = re.compile(rf"(?<![a-z0-9]){re.escape(wanted)}(?!\w)", re.IGNORECASE)
        if matches := [file for file in models if word.search(file)]:
            exact = [file for file in matches if _quant_of(file).lower() == wanted.lower()]
            return (exact or matches)[0]
    if not quant and len(models) == 1:
        return models[0]
    choices = sorted(set(map(_quant_of, models)))
    raise StartupError(
        f"{repository} has no {quant or ' or '.join(_DEFAULT_QUANTS)}; "
        f"give {repository}:QUANT with one of {', '.join(choices[:_MAX_SHOWN])}"
    )


def _quant_of(file: str) -> str:
    """The last name of a quantization in a path, or else the whole path."""
    return str((_QUANT.findall(file) or [file])[-1])


def _is_companion(file: str) -> bool:
    name = PurePosixPath(file).name
    match = _COMPANION.search(name)
    return match is not None and not ("imatrix" in match[0].lower() and _QUANT.search(name))
