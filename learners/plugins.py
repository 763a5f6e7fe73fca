"""A hospital's own models, by name. Only the name ever travels, never the code."""

from collections.abc import Callable
from importlib.metadata import entry_points
from pkgutil import resolve_name
from typing import Any

from learners.architecture import Architecture
from learners.specs import LINEAR, model_spec
from protocols.errors import InputError

ENTRY_POINT_GROUP = "fedpate.models"

Factory = Callable[[Architecture], Any]

_registered: dict[str, Factory] = {}


def register_model(name: str, factory: Factory) -> None:
    """Make `name` a model in this process. A package does so with a `fedpate.models` entry point.

    `factory` takes an `Architecture`. It returns a new torch module that maps a batch of rows to
    logits, or a new scikit-learn classifier, which is given each row flattened.

    Example:
        >>> from sklearn.tree import DecisionTreeClassifier
        >>> register_model("tree", lambda architecture: DecisionTreeClassifier(max_depth=3))
    """
    if model_spec(name).built_in:
        raise InputError(f"{name!r} is a built-in model. Register yours under another name.")
    if not callable(factory) or hasattr(type(factory), "state_dict"):
        raise InputError(f"Register a function that builds {name!r}, not the model itself.")
    _registered[name] = factory


def model_names() -> list[str]:
    """Every model that this installation can train."""
    plugins = {*_registered, *entry_points(group=ENTRY_POINT_GROUP).names}
    built_in = [LINEAR, *resolve_name("learners.networks.specs:NETWORKS")]
    return [*built_in, *sorted(plugins.difference(built_in))]


def plugin_factory(name: str) -> Factory:
    if name in _registered:
        return _registered[name]
    for entry in entry_points(group=ENTRY_POINT_GROUP, name=name):
        factory: Factory = entry.load()
        return factory
    raise InputError(
        f"There is no model named {name!r}. Choose one of {', '.join(model_names())}, "
        "or install the package that provides it."
    )
