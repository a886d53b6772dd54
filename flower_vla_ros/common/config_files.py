"""Reads YAML and JSON files into frozen, validated values, with errors that name the file and the key."""

import json
from collections import Counter
from itertools import chain
from pathlib import Path
from typing import Any, TypeVar

import yaml
from pydantic import BaseModel, ConfigDict, ValidationError

from flower_vla_ros.errors import FlowerError

MAX_DOCUMENT_BYTES = 4 << 20
_MAX_EXPANDED_BYTES = 2 * MAX_DOCUMENT_BYTES
_BYTES_PER_VALUE = 32
_NULLS = ("", "~", "null", "Null", "NULL")
_YAML_HINT = (
    "There or just above, use plain spaces, not tabs or no-break spaces, and quote any text that holds a colon or "
    "begins with a symbol."
)


class StrictModel(BaseModel):
    """A value that can't change, has no unknown keys and holds only finite numbers."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


ModelT = TypeVar("ModelT", bound=BaseModel)


class _TooLargeError(yaml.MarkedYAMLError):
    pass


class _TextLoader(yaml.BaseLoader):
    """Leaves scalars as text for the schema to convert, so that `no`, `010` and `1e-3` mean what their key expects."""

    def construct_document(self, node: Any) -> Any:
        _expanded_size(node, {})
        return super().construct_document(node)

    def construct_scalar(self, node: Any) -> Any:
        if node.tag.startswith("!"):
            raise yaml.MarkedYAMLError(problem=f"{node.tag} would be dropped as a tag", problem_mark=node.start_mark)
        return None if not node.style and node.value in _NULLS else super().construct_scalar(node)

    def construct_mapping(self, node: Any, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if str(key.value) in seen:
                problem = f"the key {key.value!r} appears twice"
                raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark, note="Keep one.")
            seen.add(str(key.value))
        mapping = super().construct_mapping(node, deep)
        merged = mapping.pop("<<", {})
        return {**merged, **mapping} if isinstance(merged, dict) else {"<<": merged, **mapping}


def _expanded_size(node: Any, known: dict[int, int]) -> int:
    """Roughly a node's bytes with its aliases written out. Nested aliases multiply, so there is a limit."""
    if id(node) not in known:
        known[id(node)] = _MAX_EXPANDED_BYTES  # An alias inside its own anchor would never end.
        if isinstance(node, yaml.ScalarNode):
            content = len(node.value)
        else:
            children = chain.from_iterable(node.value) if isinstance(node, yaml.MappingNode) else node.value
            content = sum(_expanded_size(child, known) for child in children)
        known[id(node)] = _BYTES_PER_VALUE + content
        if known[id(node)] > _MAX_EXPANDED_BYTES:
            problem = f"with its aliases written out, this is larger than {_MAX_EXPANDED_BYTES >> 20} MiB"
            note = "Remove aliases that contain other aliases, or check that it is the right file."
            raise _TooLargeError(problem=problem, problem_mark=node.start_mark, note=note)
    return known[id(node)]


def read_bytes(path: Path) -> bytes:
    """Reads a small file that a user wrote, and refuses one that is too large to be such a file."""
    try:
        with path.open("rb") as file:
            content = file.read(MAX_DOCUMENT_BYTES + 1)
    except OSError as error:
        raise FlowerError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    if len(content) > MAX_DOCUMENT_BYTES:
        raise FlowerError(f"{path} is larger than {MAX_DOCUMENT_BYTES >> 20} MiB. Check that it is the right file.")
    return content


def read_yaml(path: Path) -> Any:
    """Reads a YAML file as mappings, lists, None and text.

    Numbers and booleans stay text until `validate` converts them.
    """
    try:
        documents = [document for document in yaml.load_all(read_bytes(path), _TextLoader) if document is not None]
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise FlowerError(f"{path}, line {line}: {error.problem}. {error.note or _YAML_HINT}") from None
    except (yaml.YAMLError, RecursionError) as error:
        raise FlowerError(f"{path} is not YAML text ({str(error).splitlines()[0]}). Save it as UTF-8.") from None
    if len(documents) > 1:
        raise FlowerError(f"{path} has {len(documents)} documents. Remove the `---` between them.")
    return documents[0] if documents else None


def check_yaml_size(path: Path) -> None:
    """Refuses a file whose aliases make it huge, before a library reads it. Other faults are left to that library."""
    try:
        with path.open("rb") as file:
            for document in yaml.compose_all(file, yaml.BaseLoader):
                _expanded_size(document, {})
    except _TooLargeError as error:
        raise FlowerError(f"{path}: {error.problem}. {error.note}") from None
    except (OSError, yaml.YAMLError, RecursionError):
        pass


def read_json(path: Path) -> Any:
    def without_duplicates(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        for key, count in Counter(key for key, _ in pairs).items():
            if count > 1:
                raise FlowerError(f"{path}: the key {key!r} appears twice; keep one.")
        return dict(pairs)

    try:
        return json.loads(read_bytes(path), object_pairs_hook=without_duplicates)
    except (json.JSONDecodeError, UnicodeDecodeError, RecursionError) as error:
        raise FlowerError(f"{path} is not valid JSON: {error}. Correct it, and save it as UTF-8.") from None


def validate(model: type[ModelT], data: Any, source: object) -> ModelT:
    """Converts `data` to a `model`. Errors name `source` as the place that the data came from."""
    try:
        return model.model_validate(data)
    except ValidationError as error:
        # A list whose entries are faulty is also reported as too short.
        faults = [f for f in error.errors() if f["type"] != "too_short" or len(f["input"]) < f["ctx"]["min_length"]]
        raise FlowerError("\n".join(f"{source}: {_describe(fault)}" for fault in faults[:20])) from None


def _describe(fault: Any) -> str:
    key = ".".join(str(part) if str(part).isprintable() else repr(part) for part in fault["loc"])
    if fault["type"] == "missing":
        return f"{key} is missing, and has no default. Add it."
    if fault["type"] == "extra_forbidden" and str(fault["loc"][-1]).isdigit():
        return f"{key} is not a known key. If it follows a decimal comma, write a point."
    if fault["type"] == "extra_forbidden":
        return f"{key} is not a known key. Check its spelling and indentation, or remove it."
    if fault["type"] == "value_error":
        return f"{key}: {fault['ctx']['error']}".removeprefix(": ")
    found = fault["input"]
    if found is None:
        return f"{key} has no value. Give it one." if key else "it is empty. Check that it is the right file."
    shown = f"a {type(found).__name__}" if isinstance(found, (dict, list)) else f"{found!r:.80}"
    wanted = "Write a list, in square brackets" if fault["type"] == "tuple_type" else fault["msg"]
    return f"{key or 'the top level'}: found {shown}. {wanted}."
