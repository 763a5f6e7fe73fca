"""The stage that makes the student of the kind that was asked for."""

from dataclasses import replace

from scipy import special

from aggregator.learning import Learning, Taught
from aggregator.methods.stage import Released, Stage


class Distillation(Stage):
    """If the votes taught a model of another kind, the student learns from it on the pool."""

    def run(self, learning: Learning, released: Released) -> None:
        study, pool, taught = learning.study, learning.pool, learning.student
        if taught.model.architecture.name == (name := study.student_model):
            return
        from student.training.fitting import fit_model  # which imports torch

        risks = special.expit(taught.model.scores_of(pool.inputs))
        architecture = pool.encoder.architecture(name, study.outcome)
        model = fit_model(
            architecture,
            pool.inputs(name),
            architecture.link.class_probabilities(risks),
            device=study.running.device,
            seed=int(learning.generator.integers(2**31)),
            augment=pool.encoder.augmentation(name),
        )
        learning.taught = replace(
            Taught.scored_on(pool, model),
            degrees_of_freedom=taught.degrees_of_freedom,
            shows_signal=taught.shows_signal,
        )
