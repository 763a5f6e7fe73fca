"""The ways of training that are compared. To add one, add an `Arm` to `ARMS`."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial

from aggregator.results.charts import Style
from aggregator.results.run import student_of
from protocols.arrays import Floats
from protocols.observer import Observer
from protocols.outcomes import OutcomeKind
from protocols.study import plan
from protocols.study.settings import MethodSettings, Settings
from simulations.comparison import baselines, descent
from simulations.comparison.direct import direct_learning
from simulations.comparison.features import Features, graded_settings
from simulations.comparison.fitted import Fitted, GradientFit
from simulations.comparison.search import Factors, Searched
from simulations.comparison.trial import EncodedRecords, Trial
from student.student import Student

POOLED, FEDPATE, CENTRAL = "pooled", "fedpate", "central-dp-sgd"
DP_FEDAVG, LOW, HIGH = "dp-fedavg", "paper-low", "paper-high"
GRADED_TITLE = "fedpate, graded votes"
UNCHARGED = "That search is uncharged, so the true ε is higher than the one shown."

SGD_GRID = (
    ("learning_rate", (1 / 3, 3)),
    ("penalty", (1 / 5, 3)),
    ("added", (0, 3)),
    ("damping", (1 / 4, 4)),
    ("clip", (1 / 2, 3 / 2)),
    ("batch", (1 / 3, 3)),
    ("epochs", (3,)),
    ("learning_rate", (1 / 2, 2)),
)
# Objective perturbation's noise grows with every feature, so even untuned it tries with and without.
PERTURBED_GRID = (
    ("added", (1,)),
    ("penalty", (1 / 3, 3)),
    ("clip", (1 / 2, 3 / 2)),
    ("damping", (1 / 4, 4)),
)
PERTURBED = Factors(added=0, damping=10)


def _directly(trial: Trial, settings: Settings) -> tuple[Student, float]:
    study = trial.draft(settings)
    return student_of(direct_learning(trial, settings)), plan.cost(study.plan, study.delta)


def _trusting(trial: Trial, settings: Settings) -> tuple[Student, float]:
    from simulations.trusted.running import run_trusted  # which imports Flower

    run = run_trusted(trial.simulation(settings), Observer())
    return run.student, run.privacy.epsilon


@dataclass(frozen=True)
class Federated:
    """Trains a student, and `run` returns it with its ε.

    It takes the user's method or, if there are `options`, those with the user's models and no
    graded round.
    """

    options: Mapping[str, str] = field(default_factory=dict)
    run: Callable[[Trial, Settings], tuple[Student, float]] = _directly

    def __call__(self, trial: Trial, epsilon: float) -> Fitted:
        settings, gradient_fit = trial.settings.with_options(epsilon=epsilon), None
        if self.options:
            method = MethodSettings(
                teacher_model=settings.method.teacher_model,
                student_model=trial.study.method.student_model,
                warm_rounds=0,
            )
            settings = settings.model_copy(update={"method": method}).with_options(**self.options)
        student, spent = self.run(trial, settings)
        if settings == graded_settings(trial, epsilon):
            features = Features.of(trial, epsilon)
            gradient_fit = GradientFit(features, student.model, features.last_queries())

        def scores(part: EncodedRecords) -> Floats:
            return part.read_by(student.encoder).scores(student.model)

        curves = student.description.calibration
        return Fitted.of(scores, curves, epsilon=spent, gradient_fit=gradient_fit)


@dataclass(frozen=True)
class Arm:
    """One way of training, and how the report shows it.

    Attributes:
        style: Its title, colour and marker.
        fit: Trains it on a trial, at an ε.
        budgeted: Whether it runs once for each ε. If not, it ignores that, and costs what it costs.
        pools: Whether one party holds every record.
        any_outcome: Whether it also suits an outcome without classes.
        default: Whether it runs without being asked for.
        audited: Whether the audits that retrain use it without being asked to.
        tunes: The arm beside which --grid-search adds it.
        rival: Its description in the report's opening verdicts, if it gets one.
    """

    name: str
    style: Style
    meaning: str
    fit: Callable[[Trial, float], Fitted]
    budgeted: bool = True
    pools: bool = False
    any_outcome: bool = False
    default: bool = True
    audited: bool = False
    tunes: str = ""
    rival: str = ""

    @property
    def title(self) -> str:
        return self.style.name

    @property
    def options(self) -> Mapping[str, str]:
        """The options of `simulate` that ask for this arm."""
        return getattr(self.fit, "options", {})

    def suits(self, kind: OutcomeKind) -> bool:
        return self.any_outcome or kind.has_classes


_ARMS = (
    Arm(
        POOLED,
        Style("Pooled, no privacy", "#222222"),
        "All hospitals' records in one place, with no protection. This is the yardstick.",
        lambda trial, _: baselines.pooled(trial),
        pools=True,
        budgeted=False,
        any_outcome=True,
        audited=True,
    ),
    Arm(
        "pooled-trees",
        Style("Boosted trees, no privacy", "#66a61e", "up"),
        "Gradient-boosted trees on all hospitals' records, with no protection. They show what "
        "another kind of model could gain.",
        lambda trial, _: baselines.pooled_trees(trial),
        pools=True,
        budgeted=False,
    ),
    Arm(
        "fedavg",
        Style("FedAvg, no privacy", "#bf9b6b", "down"),
        "Federated averaging. Records stay at each hospital, but its weights leave without noise, "
        "and can give patients away.",
        Searched(
            descent.fedavg, (("learning_rate", (1 / 3, 3)), ("penalty", (1 / 5,)), ("added", (3,)))
        ),
        budgeted=False,
        any_outcome=True,
    ),
    Arm(
        "alone",
        Style("Each hospital alone", "#8c8c8c", "square"),
        "Each hospital trains on its own records, with no protection, and shares nothing. "
        "A test patient is scored by their own hospital's model, or by a random one if unknown.",
        lambda trial, _: baselines.alone(trial),
        budgeted=False,
        any_outcome=True,
        rival="A hospital that trains alone, without privacy,",
    ),
    Arm(
        FEDPATE,
        Style("fedpate", "#0072b2", "diamond"),
        "Records stay at each hospital. Only noisy sums of the teachers' votes leave. By default "
        "each patient is a teacher, who votes on how the model should change.",
        Federated(),
        any_outcome=True,
        audited=True,
    ),
    Arm(
        "class-votes",
        Style("PATE, class votes", "#003f63", "plus"),
        "Records stay at each hospital. Teachers, each trained on a shard of patients, vote on the "
        "class of pool records, in rounds of boosting. No graded votes are cast.",
        Federated({"votes": "class"}),
    ),
    Arm(
        "fedpate-dp-sgd",
        Style("PATE, DP-SGD teachers", "#56b4e9", "down"),
        "Records stay at each hospital. A few large teachers are trained privately, then vote. "
        "No graded votes are cast.",
        Federated({"teachers": "dp-sgd"}),
    ),
    Arm(
        "textbook",
        Style("Textbook PATE", "#cc79a7", "up"),
        "Records stay at each hospital. One teacher a hospital votes on the outcome, once. "
        "Nothing is calibrated.",
        Federated({"recipe": "textbook"}),
    ),
    Arm(
        DP_FEDAVG,
        Style("FedAvg with DP-SGD", "#009e73", "up"),
        "Federated averaging, with DP-SGD at each hospital, as built from Flower and Opacus. "
        "Records stay at each hospital, which adds all of its own noise.",
        descent.dp_fedavg,
        any_outcome=True,
        rival="Federated averaging with DP-SGD at each hospital",
    ),
    Arm(
        "dp-fedavg-tuned",
        Style("FedAvg with DP-SGD, tuned", "#005c43", "left"),
        f"The same, with settings picked on held-out patients. {UNCHARGED}",
        Searched(descent.dp_fedavg, (*SGD_GRID, ("rounds", (2,)))),
        any_outcome=True,
        default=False,
        tunes=DP_FEDAVG,
        rival="Federated averaging with DP-SGD, tuned outside its ε,",
    ),
    Arm(
        CENTRAL,
        Style("Central DP-SGD", "#d55e00", "square"),
        "One trusted party holds every record, and adds noise while it trains.",
        descent.central,
        pools=True,
        any_outcome=True,
        audited=True,
        rival="Central DP-SGD, which needs one party to hold every record,",
    ),
    Arm(
        "central-dp-sgd-tuned",
        Style("Central DP-SGD, tuned", "#8f3b00", "bowtie"),
        f"The same, with settings picked on held-out patients. {UNCHARGED}",
        Searched(descent.central, SGD_GRID),
        pools=True,
        any_outcome=True,
        default=False,
        tunes=CENTRAL,
        rival="Central DP-SGD with settings tuned outside its ε",
    ),
    Arm(
        LOW,
        Style("DP-SGD, Low preset", "#7570b3", "left"),
        "Central DP-SGD with clip 5 and noise 0.1. Its ε is too large to protect anyone.",
        partial(descent.preset, "low"),
        pools=True,
        budgeted=False,
        audited=True,
    ),
    Arm(
        HIGH,
        Style("DP-SGD, High preset", "#e69f00", "right"),
        "Central DP-SGD with clip 1 and noise 1, shown at the ε that this really costs.",
        partial(descent.preset, "high"),
        pools=True,
        budgeted=False,
        audited=True,
    ),
    Arm(
        "objective-perturbation",
        Style("Objective perturbation", "#882255", "bowtie"),
        "One trusted party fits a logistic model to one record a patient, with a noisy objective. "
        "Its δ is 0.",
        Searched(baselines.perturbed, PERTURBED_GRID[:1], PERTURBED),
        pools=True,
    ),
    Arm(
        "objective-perturbation-tuned",
        Style("Objective perturbation, tuned", "#55112f", "up"),
        f"The same, with settings picked on held-out patients. {UNCHARGED}",
        Searched(baselines.perturbed, PERTURBED_GRID, PERTURBED),
        pools=True,
        default=False,
        tunes="objective-perturbation",
    ),
    Arm(
        "lnmax",
        Style("LNMax", "#6a51a3", "plus"),
        "A trusted aggregator sees exact votes, adds Laplace noise and releases labels.",
        Federated({"mechanism": "lnmax"}, _trusting),
        default=False,
    ),
    Arm(
        "gnmax",
        Style("GNMax", "#9e9ac8"),
        "A trusted aggregator sees exact votes, adds Gaussian noise and releases labels.",
        Federated({"mechanism": "gnmax"}, _trusting),
        default=False,
    ),
    Arm(
        "confident",
        Style("Confident-GNMax", "#3f007d", "down"),
        "GNMax, answering only the queries on which the teachers mostly agree.",
        Federated({"mechanism": "confident"}, _trusting),
        default=False,
    ),
)
ARMS = {arm.name: arm for arm in _ARMS}
