"""Serialise fitted estimators without pickle.

The format is a signature line, one line of JSON that describes the object, and the object's arrays
in NPY format, in the order in which the JSON refers to them. Nothing is compressed.

A class with a schema (`cellflow.stages.stored_as`) is stored under its type tag and keys. Other
estimators and dataclasses are stored under their Python names, as all were in format version 1.
"""

import dataclasses
import functools
import io
import json
import sys
from typing import Any

import numpy as np
from sklearn.base import BaseEstimator

from cellflow.classify import migrations  # noqa: F401 (registers the format version 1 names)
from cellflow.classify.sklearn_state import add_missing_attributes, build_tree
from cellflow.errors import CellflowError
from cellflow.plugins import registry
from cellflow.plugins.schemas import MIGRATIONS, SCHEMAS_BY_CLASS, SCHEMAS_BY_TAG, Schema

SIGNATURE = b"cellflow-estimator 2\n"
MAX_BYTES = 4 << 30
MAX_DESCRIPTION_BYTES = 256 << 20
_READABLE_SIGNATURES = b"cellflow-estimator 1\n", SIGNATURE
_SKLEARN_TREE = "sklearn:Tree"


def dumps(estimator: BaseEstimator) -> bytes:
    """Serialise an estimator with its fitted state.

    Parameters
    ----------
    estimator : BaseEstimator
        A fitted classifier.

    Returns
    -------
    bytes
        The input of `loads`.

    Raises
    ------
    CellflowError
        If the state holds an unsupported type or exceeds `MAX_BYTES`.
    """
    arrays = io.BytesIO()
    description = json.dumps(_encode(estimator, arrays), separators=(",", ":")).encode()
    byte_count = len(description) + arrays.tell()
    if len(description) >= MAX_DESCRIPTION_BYTES or byte_count > MAX_BYTES:
        raise CellflowError(
            f"the classifier is too large to store ({byte_count:,} bytes); train a smaller one"
        )
    return b"".join([SIGNATURE, description, b"\n", arrays.getbuffer()])


def loads(data: bytes) -> BaseEstimator:
    """Deserialise an estimator written by `dumps`, of this or an earlier release.

    Only plain values, arrays, scikit-learn's estimators, and the estimators and dataclasses of
    packages that offer a classifier are instantiated. Their constructors are not called.

    Parameters
    ----------
    data : bytes
        The output of `dumps`.

    Returns
    -------
    BaseEstimator
        The fitted classifier.

    Raises
    ------
    CellflowError
        If the data is damaged, too large, too new, or needs a plugin that is not installed.
    """
    if len(data) > MAX_BYTES + len(SIGNATURE) + 1:
        raise CellflowError(f"the stored classifier is larger than {MAX_BYTES >> 30} GB")
    stream = io.BytesIO(data)
    if stream.read(len(SIGNATURE)) not in _READABLE_SIGNATURES:
        raise CellflowError(
            "this is not a stored classifier, or it is from a newer cellflow; "
            "upgrade cellflow or train the model again"
        )
    try:
        estimator = _decode(json.loads(stream.readline(MAX_DESCRIPTION_BYTES)), stream)
        if stream.read(1) or not hasattr(estimator, "predict_proba"):
            raise ValueError("expected exactly one classifier")
    except CellflowError:
        raise
    except Exception as error:
        raise CellflowError(
            f"the stored classifier is damaged ({error}); copy the model again or retrain it"
        ) from error
    return estimator


def _encode(value: Any, arrays: io.BytesIO) -> Any:
    """Return the JSON node of `value`, and append its arrays to `arrays`."""
    if isinstance(value, np.ndarray | np.generic):
        if value.dtype == object:
            return {"objects": [value.shape, _encode(value.ravel().tolist(), arrays)]}
        np.lib.format.write_array(arrays, np.asarray(value), allow_pickle=False)
        return {"array" if isinstance(value, np.ndarray) else "scalar": None}
    if value is None or type(value) in (bool, int, float, str):
        return value
    if type(value) is list:
        return [_encode(item, arrays) for item in value]
    if type(value) is tuple:
        return {"tuple": _encode(list(value), arrays)}
    if type(value) is dict:
        return {"dict": _encode([list(item) for item in value.items()], arrays)}
    if isinstance(value, np.dtype):
        return {"dtype": value.str}
    if type(value) is np.random.RandomState:
        return {"random_state": _encode(value.get_state(), arrays)}
    if schema := SCHEMAS_BY_CLASS.get(type(value)):
        return _encode_with_schema(value, schema, arrays)
    name = _get_python_name(type(value))
    if name == _SKLEARN_TREE:
        return {"tree": _encode(list(value.__reduce__()[1:]), arrays)}
    if _find_allowed_class(name) is not type(value):
        raise CellflowError(
            f"a model file cannot hold a {name}; keep a classifier's fitted state in arrays, "
            "plain values, dataclasses and scikit-learn estimators"
        )
    return {"object": [name, _get_version(type(value)), _encode(value.__getstate__(), arrays)]}


def _encode_with_schema(value: Any, schema: Schema, arrays: io.BytesIO) -> dict[str, Any]:
    attributes = vars(value)
    parameters = {name: getattr(value, name) for name in _get_parameter_names(schema.cls)}
    for name in attributes.keys() - parameters.keys() - set(schema.attributes.values()):
        if not name.startswith("_"):
            raise CellflowError(
                f"the storage schema '{schema.tag}' has no key for the attribute '{name}'; "
                "add one to its stored_as()"
            )
    state = {key: attributes[name] for key, name in schema.attributes.items() if name in attributes}
    return {
        "type": schema.tag,
        "version": _get_version(schema.cls),
        "parameters": {name: _encode(item, arrays) for name, item in parameters.items()},
        "state": {key: _encode(item, arrays) for key, item in state.items()},
    }


def _decode(node: Any, arrays: io.BytesIO) -> Any:
    """Return the value of a JSON node, reading its arrays from `arrays`."""
    match node:
        case list():
            return [_decode(item, arrays) for item in node]
        case {"array": None}:
            return np.lib.format.read_array(arrays, allow_pickle=False)
        case {"scalar": None}:
            return np.lib.format.read_array(arrays, allow_pickle=False)[()]
        case {"objects": [shape, items]}:
            return np.fromiter(_decode(items, arrays), object).reshape(shape)
        case {"tuple": items}:
            return tuple(_decode(items, arrays))
        case {"dict": items}:
            return dict(_decode(items, arrays))
        case {"dtype": str(name)}:
            return np.dtype(name)
        case {"random_state": state}:
            return _build_random_state(_decode(state, arrays))
        case {"tree": arguments}:
            return build_tree(*_decode(arguments, arrays))
        case {"type": str(tag), "version": int(version), "parameters": parameters, "state": state}:
            schema = _find_schema(tag, version)
            parameters = {name: _decode(item, arrays) for name, item in parameters.items()}
            state = {key: _decode(item, arrays) for key, item in state.items()}
            return _build_instance(schema, parameters, state)
        case {"object": [str(name), int(version), state]}:
            return _decode_without_schema(name, version, state, arrays)
        case dict():
            raise ValueError(f"unknown node with the keys {list(node)[:4]}")
    return node


def _find_schema(tag: str, version: int) -> Schema:
    """Look up a type tag. Importing a classifier also registers the classes that it contains."""
    if tag not in SCHEMAS_BY_TAG and registry.find_entries("classifier", tag):
        registry.find_stage("classifier", tag).load()
    schema = SCHEMAS_BY_TAG.get(tag)
    _check_installed(tag, schema.cls if schema else None, version)
    return SCHEMAS_BY_TAG[tag]


def _check_installed(name: str, cls: type | None, version: int) -> None:
    if cls is None:
        raise CellflowError(
            f"the model holds a {name}, which is not part of an installed classifier; "
            "install the plugin that it was trained with, or train it again"
        )
    if version > _get_version(cls):
        raise CellflowError(
            f"the model holds a newer {name} (version {version}) than is installed; upgrade it"
        )


def _build_instance(schema: Schema, parameters: dict[str, Any], state: dict[str, Any]) -> Any:
    unknown = parameters.keys() - set(_get_parameter_names(schema.cls))
    if unknown := unknown | (state.keys() - schema.attributes.keys()):
        raise CellflowError(
            f"the stored {schema.tag} has the unknown keys {sorted(unknown)}, so it is damaged or "
            "from a newer release; upgrade, or train the model again"
        )
    instance: Any = object.__new__(schema.cls)
    vars(instance).update(parameters | {schema.attributes[key]: state[key] for key in state})
    return instance


def _decode_without_schema(name: str, version: int, node: Any, arrays: io.BytesIO) -> Any:
    """Decode an object stored under its Python names, migrating it if its class has a schema."""
    cls: Any = _find_allowed_class(name)
    if migration := MIGRATIONS.get(name):
        schema = _find_schema(migration.tag, version)
        attributes = _decode(node, arrays) or {}
        names = attributes.keys() & _get_parameter_names(schema.cls)
        parameters = {name: attributes.pop(name) for name in names}
        state = {migration.get_key(name): value for name, value in attributes.items()}
        return _build_instance(schema, parameters, state)
    _check_installed(name, cls, version)
    instance, state = object.__new__(cls), _decode(node, arrays) or {}
    if name.startswith("sklearn:"):
        state = add_missing_attributes(cls, state)
    getattr(instance, "__setstate__", vars(instance).update)(state)
    return instance


def _build_random_state(state: tuple[Any, ...]) -> np.random.RandomState:
    if not 0 <= state[2] <= len(state[1]):
        raise ValueError(f"a random generator's position is out of range: {state[2]}")
    generator = np.random.RandomState()
    generator.set_state(state)
    return generator


def _get_parameter_names(cls: Any) -> list[str]:
    return cls._get_param_names() if issubclass(cls, BaseEstimator) else []


def _get_python_name(cls: type) -> str:
    # scikit-learn moves classes between its private modules, but keeps their names.
    module = "sklearn" if cls.__module__.startswith("sklearn.") else cls.__module__
    return f"{module}:{cls.__qualname__}"


def _get_version(cls: type) -> int:
    version = getattr(cls, "version", 1)
    return version if isinstance(version, int) else 1


def _find_allowed_class(name: str) -> type | None:
    """Resolve "module:Class". Only modules that offer a classifier are imported for it."""
    module, _, attribute = name.partition(":")
    if module == "sklearn":
        return _list_sklearn_estimators().get(attribute)
    package = _get_package(module)
    if package == "cellflow":  # every built-in class has a schema
        return None
    entries = registry.list_entries("classifier")
    entries = [entry for entry in entries if _get_package(entry.offer.target) == package]
    # A component's module is imported by the classifier that contains it.
    entries.sort(key=lambda entry: not entry.offer.target.startswith(f"{module}:"))
    for entry in entries:
        if module not in sys.modules and name not in MIGRATIONS:
            entry.load()
    cls = vars(sys.modules[module]).get(attribute) if entries and module in sys.modules else None
    if not isinstance(cls, type) or cls.__module__ != module:
        return None
    return cls if issubclass(cls, BaseEstimator) or dataclasses.is_dataclass(cls) else None


def _get_package(target: str) -> str:
    return target.partition(":")[0].partition(".")[0]


@functools.cache
def _list_sklearn_estimators() -> dict[str, type]:
    from sklearn.utils import all_estimators

    return dict(all_estimators())
