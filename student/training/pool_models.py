"""Models trained on the pool: first without labels, for a head start, and then on the votes."""

from dataclasses import dataclass, field

import numpy as np
from scipy import special

from learners.architecture import Architecture
from learners.encoder import Encoder
from learners.model import Inputs, Model
from protocols.arrays import Floats, Ints
from protocols.batches import Subset
from student.training.fitting import fit_model
from student.training.ridge import Ridge

PRETRAINED_AXES = 32
PRETRAINING_LOGITS = 2.0


@dataclass
class PoolModels:
    """`ridge` holds the features of the pool's `rows`."""

    encoder: Encoder
    pool: Inputs
    rows: Ints
    ridge: Ridge
    generator: np.random.Generator
    _starts: dict[str, Model] = field(default_factory=dict)

    def head_start(self, architecture: Architecture) -> Model | None:
        """A model that gives logits of 0. A network's hidden layers have been taught to find
        the pool's principal components. DenseNet and plug-ins bring their own first weights."""
        name, spec = architecture.name, architecture.spec
        if spec.stacked and name not in self._starts:
            weights = spec.constant_weights(architecture)
            assert weights
            if not spec.linear:
                leading = slice(-PRETRAINED_AXES, None)
                scores = self.ridge.scores[:, leading] / np.sqrt(self.ridge.spreads[leading] + 1e-9)
                targets = special.expit(PRETRAINING_LOGITS * scores / max(scores.std(), 1e-9))
                heads = {"outputs": targets.shape[1], "multi_label": True}
                taught = self.train(architecture.model_copy(update=heads), targets).weights
                weights |= {n: each for n, each in taught.items() if not n.startswith("output.")}
            self._starts[name] = Model(architecture, weights)
        return self._starts.get(name)

    def taught(self, architecture: Architecture, logits: Floats) -> Model:
        """A model that gives about these logits on the pool."""
        if architecture.spec.linear:
            return Model.linear(architecture, self.ridge.fit(logits, 1e-3))
        targets = architecture.link.probabilities(logits)
        return self.train(architecture, targets, start=self.head_start(architecture))

    def logits(self, model: Model) -> Floats:
        inputs = Subset.of(self.pool(model.architecture.name), self.rows)
        return model.logits(inputs, self.encoder.device)

    def train(
        self,
        architecture: Architecture,
        targets: Floats,
        *,
        places: Ints | None = None,
        weights: Floats | None = None,
        start: Model | None = None,
    ) -> Model:
        rows = self.rows if places is None else self.rows[places]
        return fit_model(
            architecture,
            Subset.of(self.pool(architecture.name), rows),
            targets,
            start=start.weights if start else None,
            row_weights=weights,
            augment=self.encoder.augmentation(architecture.name),
            device=self.encoder.device,
            seed=int(self.generator.integers(2**31)),
        )
