"""The ways of training that are compared. To add one, add an `Arm` to `ARMS`."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial

from aggregator.results.charts import Style
from protocols.arrays import Floats
from protocols.observer import Observer
from protocols.outcomes import OutcomeKind
from protocols.study import plan
from protocols.study.settings import MethodSettings, Settings
from simulations.comparison import baselines
from simulations.comparison.baselines import Fitted
from simulations.comparison.direct import direct_student
from simulations.comparison.trial import EncodedRecords, Trial
from student.student import Student

POOLED, FEDPATE, CENTRAL = "pooled", "fedpate", "central-dp-sgd"


def _directly(trial: Trial, settings: Settings) -> tuple[Student, float]:
    study = trial.draft(settings)
    return direct_student(trial, study), plan.cost(study.plan, study.delta)


def _trusting(trial: Trial, settings: Settings) -> tuple[Student, float]:
    from simulations.trusted.running import run_trusted  # which imports Flower

    run = run_trusted(trial.simulation(settings), Observer())
    return run.student, run.privacy.epsilon


@dataclass(frozen=True)
class Federated:
    """Trains a student, and `run` returns it with its ε.

    It takes the user's method or, if there are `options`, those and the user's models.
    """

    options: Mapping[str, str] = field(default_factory=dict)
    run: Callable[[Trial, Settings], tuple[Student, float]] = _directly

    def __call__(self, trial: Trial, epsilon: float) -> Fitted:
        settings = trial.settings.with_options(epsilon=epsilon)
        if self.options:
            method = MethodSettings(
                teacher_model=settings.method.teacher_model,
                student_model=trial.study.method.student_model,
            )
            settings = settings.model_copy(update={"method": method}).with_options(**self.options)
        student, spent = self.run(trial, settings)

        def scores(part: EncodedRecords) -> Floats:
            if student.learnt or student.encoder.encoding != part.encoder.encoding:
                return student.scores(part.records)
            return baselines.model_scores(student.model, part)

        return Fitted.of(scores, student.description.calibration, epsilon=spent)


@dataclass(frozen=True)
class Arm:
    """One way of training, and how the report shows it.

    Attributes:
        style: Its title, colour and marker.
        fit: Trains it on a trial, at an ε.
        budgeted: Whether it runs once for each ε. If not, it ignores that, and costs what it costs.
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
        budgeted=False,
        any_outcome=True,
        audited=True,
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
        Style("fedpate, class votes", "#003f63", "plus"),
        "Records stay at each hospital. PATE as published: teachers, each trained on a shard of "
        "patients, vote on the class of pool records.",
        Federated({"votes": "class"}),
    ),
    Arm(
        "fedpate-dp-sgd",
        Style("fedpate, DP-SGD teachers", "#56b4e9", "down"),
        "Records stay at each hospital. A few large teachers are trained privately, then vote.",
        Federated({"teachers": "dp-sgd"}),
    ),
    Arm(
        "textbook",
        Style("Textbook PATE", "#cc79a7", "up"),
        "Records stay at each hospital. One teacher a hospital votes on the outcome, once.",
        Federated({"recipe": "textbook"}),
    ),
    Arm(
        CENTRAL,
        Style("Central DP-SGD", "#d55e00", "square"),
        "One trusted party holds every record, and adds noise while it trains.",
        baselines.central,
        any_outcome=True,
        audited=True,
        rival="Central DP-SGD, which needs one party to hold every record,",
    ),
    Arm(
        "central-dp-sgd-tuned",
        Style("Central DP-SGD, tuned", "#8f3b00", "bowtie"),
        "The best of a grid of settings, picked on held-out patients. The search is uncharged: its "
        "privacy cost is not counted, so the true ε is higher than the one shown.",
        partial(baselines.central, tuned=True),
        default=False,
        tunes=CENTRAL,
        rival="Central DP-SGD with settings tuned outside its ε",
    ),
    Arm(
        "paper-low",
        Style("DP-SGD, Low preset", "#b8a000", "left"),
        "Central DP-SGD with clip 5 and noise 0.1. Its ε is too large to protect anyone.",
        lambda trial, _: baselines.preset(trial, "low"),
        budgeted=False,
    ),
    Arm(
        "paper-high",
        Style("DP-SGD, High preset", "#e69f00", "right"),
        "Central DP-SGD with clip 1 and noise 1, shown at the ε that this really costs.",
        lambda trial, _: baselines.preset(trial, "high"),
        budgeted=False,
    ),
    Arm(
        "objective-perturbation",
        Style("Objective perturbation", "#009e73", "bowtie"),
        "One trusted party fits a logistic model to one record a patient, with a noisy objective. "
        "Its δ is 0.",
        baselines.perturbed,
    ),
    Arm(
        "objective-perturbation-tuned",
        Style("Objective perturbation, tuned", "#005c43", "up"),
        "The same, after a search for its settings. That is uncharged: its privacy cost is not "
        "counted, so the true ε is higher than the one shown.",
        partial(baselines.perturbed, tuned=True),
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
