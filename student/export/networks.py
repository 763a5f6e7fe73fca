"""The parts of a student that run in torch, traced to ONNX from the code that predicts."""

import logging
import warnings
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from learners.devices import CPU
from learners.estimators import Estimator
from learners.images.vectors import vector_function
from learners.model import Model
from learners.networks.lookup import build
from learners.networks.modules import Wrapped
from protocols.errors import InputError
from student.export.expression import OPSET, Expr, node
from student.student import Student

EXAMPLE_ROWS = 3


def network_logits(model: Model, tensor: Expr | None, features: Sequence[Expr]) -> list[Expr]:
    """Return the logits of a network that reads `features`, a `tensor`, or both at every hour."""
    network = build(model.architecture, CPU, start=model.weights)
    if isinstance(network, Estimator):
        raise InputError(
            f"{model.architecture.name!r} is a scikit-learn plug-in, which cannot be exported. Fit "
            "a built-in student to the same labels, at no privacy cost: fedpate student fit DIR."
        )

    def logits(rows: Tensor, static: Tensor | None = None) -> Tensor:
        if static is not None:
            rows = torch.cat([rows, static[:, None].expand(-1, rows.shape[1], -1)], 2)
        if isinstance(network, Wrapped):
            return torch.as_tensor(network.module.eval()(rows))
        return network.logits(network.start[None], rows[None])[0]

    return _traced(logits, tensor, features)


def image_vector(student: Student, image: Expr) -> list[Expr]:
    """Return the features that a linear model or an MLP reads of an image."""
    images = student.description.encoding.images
    assert images
    return _traced(vector_function(images, student.learnt, CPU), image, [])


def _traced(
    function: Callable[..., Tensor], tensor: Expr | None, features: Sequence[Expr]
) -> list[Expr]:
    class Traced(nn.Module):
        def forward(self, *given: Tensor) -> Tensor:
            return function(*given)

    tensors = [] if tensor is None else [tensor]
    shapes = [each.value[1] for each in tensors]
    if features:
        shapes.append((len(features),))
    example = tuple(torch.zeros(EXAMPLE_ROWS, *shape) for shape in shapes)
    for name in ("torch.onnx", "onnxscript", "onnx_ir"):
        logging.getLogger(name).setLevel(logging.ERROR)
    with torch.no_grad(), warnings.catch_warnings(action="ignore"):
        outputs = function(*example).shape[1]
        try:
            program = torch.onnx.export(
                Traced().eval(),
                example,
                dynamic_shapes=[tuple({0: torch.export.Dim.DYNAMIC} for _ in example)],
                opset_version=OPSET,
                verbose=False,
            )
        except torch.onnx.OnnxExporterError as error:
            cause = str(error.__cause__ or error).partition("\n")[0]
            raise InputError(f"torch cannot export this model to ONNX: {cause}") from error
    assert program
    traced = node("network", *tensors, *features, value=program.model_proto)
    return [node("pick", traced, value=at) for at in range(outputs)]
