"""Whether a record's values can make a module fail on a GPU.

On a CPU, a bad index raises an error, which is contained. On a GPU it trips an assertion that ends
all the process's work, and so one patient could cause a failure that the coordinator sees.
"""

import copy
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

#: These assert that floating-point values are in range.
ASSERTING = ("_assert_async", "bernoulli", "binary_cross_entropy", "multinomial", "poisson")
INDEX_TYPES = (torch.int32, torch.int64)


def gpu_hazard(module: nn.Module, input_shape: tuple[int, ...]) -> str | None:
    """Return what the module does that a record could make fail on a GPU, or None.

    It is traced on tensors without values. So if it branches on a value, or makes a shape from one,
    the trace fails. Otherwise the trace holds all that it can do.
    """
    try:
        for training in (False, True):
            rows = torch.empty(2, *input_shape, device="meta")
            traced = copy.deepcopy(module).to("meta").train(training)
            with _Following(rows):
                traced(rows)
    except Exception as error:
        return str(error).partition("\n")[0]
    return None


class _Following(TorchDispatchMode):
    """Follows what is computed from the rows, and raises if any of it reaches an assertion."""

    def __init__(self, rows: Tensor) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._derived = {rows.untyped_storage()}

    def __torch_dispatch__(
        self, operation: Any, types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        derived = [t for t in _tensors((args, kwargs)) if t.untyped_storage() in self._derived]
        name = operation.overloadpacket.__name__.rstrip("_")
        harmless = operation.is_view or torch.Tag.pointwise in operation.tags or name == "_to_copy"
        indexes = not harmless and any(each.dtype in INDEX_TYPES for each in derived)
        if indexes or (derived and name in ASSERTING):
            raise ValueError(f"it calls {name} on a record's values")
        results = operation(*args, **(kwargs or {}))
        if derived and not (name.endswith("_like") or name.startswith("new_")):
            self._derived.update(each.untyped_storage() for each in _tensors(results))
        return results


def _tensors(values: object) -> list[Tensor]:
    return [each for each in tree_leaves(values) if isinstance(each, Tensor)]
