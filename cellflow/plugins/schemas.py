"""Storage schemas: the type tags and keys under which fitted classifiers are serialised.

A schema decouples a model file from Python names, so that classes, attributes and modules can be
renamed without invalidating stored models. `cellflow.classify.storage` reads and writes the files.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

_ESTIMATOR_ATTRIBUTES = {
    "classes": "classes_",
    "feature_count": "n_features_in_",
    "feature_names": "feature_names_in_",
}


@dataclass(frozen=True)
class Schema:
    """The type tag of a class, and the attribute that holds each stored key."""

    tag: str
    cls: type
    attributes: Mapping[str, str]


@dataclass(frozen=True)
class Migration:
    """The type tag and keys of an object that was stored under its Python names."""

    tag: str
    keys: Mapping[str, str]

    def get_key(self, attribute: str) -> str:
        """Return the stored key for an attribute name found in an old file."""
        return self.keys.get(attribute, attribute.removesuffix("_"))


SCHEMAS_BY_TAG: dict[str, Schema] = {}
SCHEMAS_BY_CLASS: dict[type, Schema] = {}
MIGRATIONS: dict[str, Migration] = {}


def stored_as[T: type](
    tag: str, *keys: str, attributes: Mapping[str, str] | None = None
) -> Callable[[T], T]:
    """Declare the storage schema of an estimator or dataclass.

    An estimator's parameters, `classes_`, `n_features_in_` and `feature_names_in_` are stored
    without being declared. Attributes that start with an underscore are not stored, and any other
    undeclared attribute is an error when the model is saved.

    Parameters
    ----------
    tag : str
        The type tag, which must never change. For a classifier it is the registered name. For a
        class inside a classifier, prefix it with the plugin's name, as in ``"lab/tree"``.
    *keys : str
        The keys of the fitted state, in addition to those of base classes. By default, key ``k``
        is the attribute ``k_`` of an estimator, or the field ``k`` of a dataclass.
    attributes : mapping of str to str, optional
        The attribute of each key whose attribute has another name, such as after a rename.

    Returns
    -------
    callable
        A class decorator.
    """

    def register_schema(cls: T) -> T:
        registered = SCHEMAS_BY_TAG.get(tag)
        if registered and repr(registered.cls) != repr(cls):
            raise ValueError(f"the type tag '{tag}' of {cls} is already used by {registered.cls}")
        is_estimator = hasattr(cls, "get_params")
        declared = dict(_ESTIMATOR_ATTRIBUTES) if is_estimator else {}
        for base in reversed(cls.__mro__[1:]):
            if base in SCHEMAS_BY_CLASS:
                declared |= SCHEMAS_BY_CLASS[base].attributes
        declared |= {key: f"{key}_" if is_estimator else key for key in keys}
        schema = Schema(tag, cls, declared | dict(attributes or {}))
        SCHEMAS_BY_TAG[tag] = SCHEMAS_BY_CLASS[cls] = schema
        return cls

    return register_schema


def register_migrations(
    package: str, tags: Mapping[str, str], keys: Mapping[str, str] | None = None
) -> None:
    """Map the Python names in models stored without a schema to type tags and keys.

    Call it at import time, in a module that the package's classifiers import.

    Parameters
    ----------
    package : str
        The package that defined the classes when the models were stored.
    tags : mapping of str to str
        The type tag of each former ``"module:Class"``, with the module relative to `package`.
        The module is empty for a class that the package's ``__init__`` defined.
    keys : mapping of str to str, optional
        The key of each former attribute name. By default it is the name without its trailing
        underscore.
    """
    all_keys = {name: key for key, name in _ESTIMATOR_ATTRIBUTES.items()} | dict(keys or {})
    for name, tag in tags.items():
        separator = "" if name.startswith(":") else "."
        MIGRATIONS[f"{package}{separator}{name}"] = Migration(tag, all_keys)
