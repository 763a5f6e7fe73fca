"""A hospital's own models, by name. Only the name ever travels, never the code."""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib.metadata import entry_points
from pkgutil import resolve_name
from types import FunctionType, ModuleType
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


@contextmanager
def failures_explained(architecture: Architecture) -> Iterator[None]:
    """Turn whatever a model raises, while it has seen only made-up rows, into an error that names it."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        raise InputError(
            f"The model {architecture.name!r} failed on made-up rows of shape "
            f"{architecture.input_shape}: {error}. Fix it, or choose a built-in model."
        ) from error


def check_new(architecture: Architecture) -> None:
    """Raise unless the plug-in's factory gives a new model each time, with no part of it fitted.

    A model that has seen records could carry them into every teacher's votes, beyond what is charged.
    """
    name, factory = architecture.name, plugin_factory(architecture.name)
    if (model := factory(architecture)) is factory(architecture):
        raise InputError(
            f"The factory of {name!r} returns the same object each time, so one teacher's fit could "
            "reach the next. Build a new model in each call."
        )
    for fitted in filter(_is_fitted, _parts(model)):
        raise InputError(
            f"The model {name!r} holds a {type(fitted).__name__} that is already fitted. What it "
            "learnt would reach every teacher, outside the guarantee. Give only unfitted estimators."
        )


def _parts(model: object) -> Iterator[object]:
    """Yield the model and all that it holds, at any depth. Code holds only its closure and defaults."""
    seen, waiting = dict[int, object](), [model]
    while waiting:
        if id(part := waiting.pop()) in seen or isinstance(part, type | ModuleType):
            continue
        seen[id(part)] = part
        yield part
        if isinstance(part, FunctionType):
            waiting += [part.__closure__, part.__defaults__, part.__kwdefaults__]
        else:
            waiting += gc.get_referents(part)


def _is_fitted(part: object) -> bool:
    """By scikit-learn's convention, only `fit` sets attributes whose names end in an underscore."""
    names = getattr(part, "__dict__", ()) if hasattr(type(part), "fit") else ()
    return any(name.endswith("_") and not name.startswith("__") for name in names)
