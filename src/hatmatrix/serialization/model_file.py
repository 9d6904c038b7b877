"""Model files: versioned JSON with a checksum."""

import hashlib
import json
import os
from pathlib import Path
from typing import Any

import hatmatrix
from hatmatrix.errors import HatmatrixError, check_keywords, warn
from hatmatrix.models.fit import Fit
from hatmatrix.runtime.atomic_write import open_atomic
from hatmatrix.serialization.schema import decode_model, encode_record, predictor
lazy from hatmatrix.serialization.migrations import migrate_format_1
lazy from hatmatrix.serialization.reader import read_model
lazy from hatmatrix.serialization.writer import write_model

FORMAT = "hatmatrix model"
#: Increment it when the schema changes after a release, and add a migration.
VERSION = 2
_ENVELOPE_KEYS = ("format", "version", "written_by", "sha256")


def save(fit: Fit, path: str | os.PathLike[str]) -> None:
    """Write a model as JSON, as `fit.save(path)` does.

    Examples
    --------
    >>> import pathlib, tempfile
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     hm.save(hm.ols("dist ~ speed", "examples/cars.csv"), pathlib.Path(directory, "a.json"))
    """
    model = write_model(fit)
    document = {
        "format": FORMAT,
        "version": VERSION,
        "written_by": f"hatmatrix {hatmatrix.__version__}",
        **encode_record(model),
    }
    document["sha256"] = compute_checksum(document)
    # The warning comes first, so that turning warnings into errors prevents the disclosure.
    if data := _describe_training_data(model.predictor):
        warn(f"The model file {path} holds training data: {data}. Share it as you would the data.")
    with open_atomic(path) as file:
        file.write(json.dumps(document, allow_nan=False, separators=(",", ":")).encode() + b"\n")


def _describe_training_data(saved: predictor.Predictor) -> str | None:
    match saved:
        case predictor.KernelRegression() | predictor.Loess():
            return "local regression needs the predictors, response and weight of every row"
        case predictor.SmoothingSpline():
            return "a smoothing spline needs each distinct x with its mean response and weight"
        case predictor.AdditivePredictor():
            bases = (margin.basis for smooth in saved.smooths for margin in smooth.margins)
            if any(isinstance(basis, predictor.ThinPlateBasis) for basis in bases):
                return "the knots of a thin-plate smooth are rows of its predictors"
    return None


def compute_checksum(document: dict[str, Any]) -> str:
    """The SHA-256 of the content, independent of indentation, line ends and encoding."""
    content = {key: value for key, value in document.items() if key != "sha256"}
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()


@check_keywords
def load(path: str | os.PathLike[str]) -> Fit:
    """Read a model that `.save` wrote. It predicts and gives intervals without the data.

    Examples
    --------
    >>> import pathlib, tempfile
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     path = pathlib.Path(directory, "cars.json")
    ...     hm.ols("dist ~ speed", "examples/cars.csv").save(path)
    ...     hm.load(path).predict({"speed": [20]}).round(2)
    array([61.07])
    """
    document = _read_document(path)
    try:
        parts = {key: value for key, value in document.items() if key not in _ENVELOPE_KEYS}
        if document["version"] == 1:
            parts = migrate_format_1(parts)
        return read_model(decode_model(parts))
    except Exception as error:
        reason = f"it has no {error}" if isinstance(error, KeyError) else str(error).rstrip(".")
        raise HatmatrixError(f"{path} does not describe a valid model: {reason}.") from error


def _read_document(path: str | os.PathLike[str]) -> dict[str, Any]:
    document = _parse_json(path)
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise HatmatrixError(f"{path} is not a hatmatrix model file.")
    version = document.get("version")
    if isinstance(version, int) and version > VERSION:
        raise HatmatrixError(
            f"{path} has the newer format version {version}, and this hatmatrix reads up to "
            f"version {VERSION}. Upgrade hatmatrix."
        )
    if document.get("sha256") != compute_checksum(document):
        raise HatmatrixError(
            f"{path} was edited or damaged after it was saved: its checksum does not match."
        )
    if version not in range(1, VERSION + 1):
        raise HatmatrixError(f"{path} has the unknown format version {version!r:.40}.")
    return document


def _parse_json(path: str | os.PathLike[str]) -> Any:
    """The file's JSON value, or None if it is neither JSON nor the start of a model file."""
    if not isinstance(path, str | os.PathLike):
        raise HatmatrixError(f"path must name a model file, but is a {type(path).__name__}.")
    try:
        with Path(os.path.expanduser(path)).open("rb") as file:
            start = file.read(200)
            # A large data file given by mistake is not read to its end.
            content = start + file.read() if b"{" in start else start
    except OSError as error:
        raise HatmatrixError(f"Cannot read {path}: {error.strerror}.") from error
    if not content.strip():
        raise HatmatrixError(f"{path} is empty.")
    try:
        return json.loads(content)
    except (ValueError, RecursionError) as error:
        if FORMAT.encode() in start or f'{{"format":"{FORMAT}'.encode().startswith(content):
            raise HatmatrixError(f"{path} is truncated or damaged: {error}.") from error
        return None
