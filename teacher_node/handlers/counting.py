"""Each row's part of the tables of counts, the histograms and the moments."""

import math

import numpy as np

from learners.encoder import Encoder
from learners.model import Model
from protocols.arrays import Floats, Ints
from protocols.batches import Subset
from protocols.outcomes import outcome_kind
from protocols.outcomes.kind import band_of
from protocols.study.cohort_counts import CELLS, CohortCounts, CohortRequest, cells_of
from protocols.study.methods.graded import HistogramRequest, Histograms
from protocols.study.request import Request
from protocols.study.steps import Counts, CountsRequest, Moments, moment_rows
from teacher_node.handlers.checks import checked_encoder, checked_student, require
from teacher_node.kernel.parts import Products, Table
from teacher_node.kernel.work import Context, Work


def counts(step: Counts, request: Request, context: Context) -> Work:
    study, cohort, kind = context.study, context.cohort, outcome_kind(context.study.outcome)
    asked, encoder = CountsRequest.read(request, step), checked_encoder(request, context)
    require(step.cells == kind.cells and not (step.held_out or step.group))
    model = None
    if step.bands > 1:
        model = checked_student(asked.student, study.student_model, encoder, study.outcome)

    def work() -> Table:
        scores = np.zeros((len(cohort), step.heads))
        # Left to the kernel's bound, how much a patient loses would depend on their labels.
        records = np.bincount(cohort.patient, cohort.shares)[cohort.patient]
        kept = np.minimum((study.data.most_rows or 1) / records, 1)[:, None, None]
        if model:
            rows = cohort.asked(step)
            scores[rows] = student_scores(model, encoder, rows, context)

        def entries(rows: Ints) -> tuple[Ints, Ints, Floats]:
            truth, band = cohort.truth[rows], band_of(scores[rows], asked.edges)
            if asked.baseline is None:
                added = kind.counts(truth)
            else:
                added = kind.banded_counts(truth, scores[rows], asked.baseline.astype(float))
            place = np.arange(step.heads), 0, band, 0
            cell = np.ravel_multi_index(place, step.shape)[..., None] + np.arange(step.cells)
            return np.arange(len(rows))[:, None, None], cell, added * kept[rows] * asked.weights

        return Table(entries)

    return work


def cohort_counts(step: CohortCounts, request: Request, context: Context) -> Work:
    encoding, cohort = context.study.encoding, context.cohort
    asked = CohortRequest.read(request, step, encoding)

    def work() -> Table:
        parsed = cohort.cells
        weights = 1 / math.sqrt(step.columns) / np.bincount(cohort.patient)[cohort.patient]

        def entries(rows: Ints) -> tuple[Ints, Ints, Floats]:
            cells = [
                at * CELLS + cells_of(encoding.columns[place], parsed.values(place, rows), cuts)
                for at, (place, cuts) in enumerate(zip(asked.columns, asked.cuts, strict=True))
            ]
            return np.arange(len(rows))[:, None], np.column_stack(cells), weights[rows, None]

        return Table(entries)

    return work


def histograms(step: Histograms, request: Request, context: Context) -> Work:
    asked = HistogramRequest.read(request, step, context.study.encoding)

    def work() -> Table:
        parsed, shares = context.cohort.cells, context.cohort.shares

        def entries(rows: Ints) -> tuple[Ints, Ints, Floats]:
            column, row, bins = asked.counted(parsed.numbers(asked.columns.tolist(), rows))
            return row, column * step.bins + bins, asked.weights[column, bins] * shares[rows[row]]

        return Table(entries)

    return work


def moments(step: Moments, request: Request, context: Context) -> Work:
    cohort, bounds = context.cohort, context.study.encoding.bounds

    def work() -> Products:
        features, chosen = cohort.inputs(), np.isin(np.arange(len(cohort)), cohort.one_row_each())

        def factors(rows: Ints) -> tuple[Floats, Floats]:
            scaled = moment_rows(features[rows], bounds)
            return scaled * chosen[rows, None], scaled

        return Products(factors)

    return work


def student_scores(model: Model, encoder: Encoder, rows: Ints, context: Context) -> Floats:
    """Return each row's scores, from that row alone. A linear model's are exact sums."""

    def logits(part: Model) -> Floats:
        if part.is_linear:
            return part.logits(Subset(context.cohort.features(encoder), rows))
        kind, inputs = part.architecture, context.cohort.inputs(part.architecture.name, encoder)
        from learners.devices import choose_device
        from learners.networks.places import turns
        from learners.prediction import separate_logits

        # A patient's rows take neighbouring places, so that they share a batch.
        keys = context.cohort.teacher(2**32)[rows] + turns(context.cohort.patient[rows])
        device = choose_device(context.device)
        return separate_logits(kind, part.weights, Subset.of(inputs, rows), keys, device=device)

    return model.architecture.link.head_scores(model.combined(logits))
