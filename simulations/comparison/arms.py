"""The ways of training that are compared."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True, kw_only=True)
class Arm:
    """A `budgeted` arm runs once for each ε. The others cost what they cost."""

    title: str
    colour: str
    meaning: str
    budgeted: bool = True
    default: bool = True


POOLED, ALONE, FEDPATE, CENTRAL = "pooled", "alone", "fedpate", "central-dp-sgd"
TUNED, PERTURBED = "central-dp-sgd-tuned", "objective-perturbation"
ARMS = {
    POOLED: Arm(
        title="Pooled, no privacy",
        colour="#222222",
        meaning="All hospitals' records in one place, with no protection. This is the yardstick.",
        budgeted=False,
    ),
    ALONE: Arm(
        title="Each hospital alone",
        colour="#8c8c8c",
        meaning="Each hospital trains on its own records, with no protection, and shares nothing. "
        "A test patient is scored by their own hospital's model, or by a random one if unknown.",
        budgeted=False,
    ),
    FEDPATE: Arm(
        title="fedpate",
        colour="#0072b2",
        meaning="Records stay at each hospital. Only noisy sums of the teachers' votes leave. By "
        "default each patient is a teacher, who votes on how the model should change.",
    ),
    "class-votes": Arm(
        title="fedpate, class votes",
        colour="#003f63",
        meaning="Records stay at each hospital. PATE as published: teachers, each trained on a shard of "
        "patients, vote on the class of pool records.",
    ),
    "fedpate-dp-sgd": Arm(
        title="fedpate, DP-SGD teachers",
        colour="#56b4e9",
        meaning="Records stay at each hospital. A few large teachers are trained privately, then vote.",
    ),
    "textbook": Arm(
        title="Textbook PATE",
        colour="#cc79a7",
        meaning="Records stay at each hospital. One teacher a hospital votes on the outcome, once.",
    ),
    CENTRAL: Arm(
        title="Central DP-SGD",
        colour="#d55e00",
        meaning="One trusted party holds every record, and adds noise while it trains.",
    ),
    TUNED: Arm(
        title="Central DP-SGD, tuned",
        colour="#8f3b00",
        meaning="The best of a grid of settings, picked on held-out patients. The search is "
        "uncharged: its privacy cost is not counted, so the true ε is higher than the one shown.",
        default=False,
    ),
    "paper-low": Arm(
        title="DP-SGD, Low preset",
        colour="#b8a000",
        meaning="Central DP-SGD with clip 5 and noise 0.1. Its ε is too large to protect anyone.",
        budgeted=False,
    ),
    "paper-high": Arm(
        title="DP-SGD, High preset",
        colour="#e69f00",
        meaning="Central DP-SGD with clip 1 and noise 1, shown at the ε that this really costs.",
        budgeted=False,
    ),
    PERTURBED: Arm(
        title="Objective perturbation",
        colour="#009e73",
        meaning="One trusted party fits a logistic model to one record a patient, with a noisy "
        "objective. Its δ is 0.",
    ),
    "objective-perturbation-tuned": Arm(
        title="Objective perturbation, tuned",
        colour="#005c43",
        meaning="The same, after a search for its settings. That is uncharged: its privacy cost is "
        "not counted, so the true ε is higher than the one shown.",
        default=False,
    ),
    "lnmax": Arm(
        title="LNMax",
        colour="#6a51a3",
        meaning="A trusted aggregator sees exact votes, adds Laplace noise and releases labels.",
        default=False,
    ),
    "gnmax": Arm(
        title="GNMax",
        colour="#9e9ac8",
        meaning="A trusted aggregator sees exact votes, adds Gaussian noise and releases labels.",
        default=False,
    ),
    "confident": Arm(
        title="Confident-GNMax",
        colour="#3f007d",
        meaning="GNMax, answering only the queries on which the teachers mostly agree.",
        default=False,
    ),
}
CLASSLESS_ARMS = (POOLED, ALONE, FEDPATE, CENTRAL)
"""Those that can learn a time to an event or a number."""

# The options that make each of the other federated arms. They keep the user's models.
METHODS: dict[str, dict[str, Any]] = {
    "class-votes": {"votes": "class"},
    "fedpate-dp-sgd": {"teachers": "dp-sgd"},
    "textbook": {"recipe": "textbook"},
    "lnmax": {"mechanism": "lnmax"},
    "gnmax": {"mechanism": "gnmax"},
    "confident": {"mechanism": "confident"},
}
