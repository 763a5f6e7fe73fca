"""The constants of the default method. docs/method.md has their equations, and what each earns."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Tuning:
    """How graded votes are planned and fitted. No field bears on the privacy guarantee.

    A pair is a least and a most. μ is the whole budget as a signal-to-noise ratio.
    """

    # Shares of the budget. The rounds divide what is left.
    prevalence_shares: tuple[float, float] = (0.01, 0.1)
    """For the outcome's overall counts."""
    cell_signal: float = 10
    """The signal-to-noise ratio beyond which a cell of those counts gets no more."""
    survey_shares: tuple[float, float] = (0.006, 0.025)
    """For each of two histograms: the most if the pool has an empty or constant column."""
    means_share: float = 0.025
    """For the features' means."""
    drift_share: float = 0.07
    """For their means in each period of follow-up, if rows have entry times."""
    moments_share: float = 0.12
    """For the means and covariances that stand in for a pool."""
    products_share: float = 0.025
    """For the strongest columns' correlations, which the effects need."""
    cohort_share: float = 0.01
    """For the cohort table."""
    calibration_shares: tuple[float, float] = (0.01, 0.07)
    """For the counts by band of the student's score."""
    calibration_noise: float = 0.002
    """The error in risk below which those counts get no more."""
    calibration_bands: tuple[int, int] = (3, 7)
    """How many bands they have."""
    band_signal: float = 36
    """The patients times μ that b bands need, over b³."""
    residuals_shares: tuple[float, float] = (0.01, 0.06)
    """For a time to an event's observed less expected events."""
    residuals_signal: float = 1_200
    """The patients times μ at which those would need the whole budget."""
    most_copies: int = 64
    """How often one sum may be sent, each time under its own noise."""
    most_noise_draws: int = 160_000
    """What the copies of one release may cost all the hospitals together."""

    # A patient's weight in a table of counts
    default_rows: int = 3
    """Its bound, in rows, if the pool has no patient column."""
    attender_risk: float = 0.15
    """By how much the risk of the rows that lose weight may differ from the others'."""

    # Rounds
    rounds: int = 10
    """How many a usual study has."""
    pure_rounds: int = 4
    """How many a study with δ = 0 has."""
    pure_queries: int = 24
    """The most queries in each of those."""
    even_share: float = 0.03
    """The share of a round's precision that is spread evenly over its queries, and not aimed."""
    clip_noise_ratios: tuple[float, ...] = (1, 12, 45)
    """Ratios of a round's noise to its sampling variance, at which `unclipped_shares` apply."""
    unclipped_shares: tuple[float, ...] = (0.7, 0.5, 0.2)
    """The share of the votes' total squared norm that stays under the clip."""
    harmless_noise: float = 0.1
    """The share of the sampling variance up to which the clip is widened, at the cost of noise."""
    bias_removed: float = 1
    """The share of the clip's expected bias that is taken off the votes, if the pool is large."""

    # Hospitals that differ
    hospital_share: float = 0.02
    """Of the budget, for each of the hospitals' own releases: levels, means and the screening."""
    screened_after: float = 0.2
    """The share of the rounds before the screening."""
    false_alarm: float = 5e-4
    """The chance in a study that noise alone makes a sound hospital fail one of its tests."""
    least_agreement: float = 1 / 3
    """The share of the usual agreement with the student that a hospital must be able to have."""
    faulty_ratio: float = 10
    """The factor between a hospital's odds or hazard and the usual ones, beyond which it fails."""
    unusual_ratio: float = 3
    """Few events are hard to count. Such a hospital must also be clearly this far below the usual."""

    # Repairing the pool
    most_surveyed: int = 512
    """The most columns in the first histogram."""
    refitted: tuple[int, int] = (8, 128)
    """Columns in the second: the least, beside those that the pool leaves open, and the most."""
    least_outside: float = 0.06
    """The share of the rows that must lie outside the pool's range for a column to be refitted."""
    clear_deviations: float = 3
    """How many deviations of its noise a count or a shift must reach to be believed."""
    clear_outside: float = 4.5
    """The same for all the values outside a column's range, where there are few columns."""
    least_inflation: float = 0.02
    """What is added to each variance of any pool, as a share of the mean variance."""
    size_inflation: float = 0.3
    """What is added beyond that, times the features over the pool's records."""
    shift_inflation: float = 0.4
    """Or, if it is more, times the squared shift of the means over the mean variance."""

    # The filter
    diffuse_variance: float = 100
    """The covariance of a gradient before any vote, as a multiple of the Hessian."""
    forgetting: tuple[float, float] = (0.1, 1)
    """The relative variance of a step's forecast change in gradient: a base, and times the inflation."""
    secant_deviations: float = 2
    """How many deviations the curvature along a step must exceed the Hessian's by, to be added."""
    harmless_excess: float = 0.7
    """The relative excess of curvature up to which only the step's own direction is stiffened."""
    damping: tuple[float, float] = (0.5, 1)
    """Beyond that, the share of the Hessian added for each unit of excess, and the most at once."""
    largest_surprise: float = 10
    """A round that is further from its forecast is drawn in to this, lest one spoil the fit."""
    longest_step: float = 1
    """The most that one round may change the logits, in root mean square."""

    # The prior
    first_intercept_variance: float = 0.05
    """The intercept's variance that the first round is aimed by."""
    knot_variance: float = 0.1
    """The first prior variance of a spline's value at one knot, against a plain feature's."""
    rise_variance: float = 0.05
    """The same for a spline's rise from one knot to all later ones."""
    pair_variance: float = 0.05
    """The same for a product of two columns."""
    prior_counts: tuple[float, ...] = (2, 3, 2.5)
    """The well-measured weights that move a scale half-way: of all, of a kind, and of a column."""
    prior_steps: int = 2
    """How many times a round moves those scales."""

    # Splines and pairs
    plain_rounds: float = 0.3
    """The share of the rounds before any are added."""
    patients_for_a_feature: float = 25
    """The patients times μ that each needs."""
    useful_mu: float = 1.5
    """The μ beyond which the patients alone limit them."""
    added: tuple[int, int] = (20, 300)
    """How many features they add, if any."""
    added_for_a_column: int = 40
    """The most for each column of the table."""
    usual_size: tuple[int, int] = (60, 450)
    """For speed: how many even a wide table may add, and the most features with more than that."""
    pairs_share: float = 0.4
    """The most of those features that are pairs."""
    knots: tuple[int, int] = (8, 40)
    """How many a spline is allowed."""
    dominant_share: float = 0.2
    """The share of the pool above which one value counts only once among the knots' quantiles."""
    common_share: float = 0.05
    """The share of the pool above which other knots keep clear of a value."""
    clearance: tuple[float, float] = (8, 0.5)
    """By how far: in multiples of the column's shift, and at most, in levels."""

    # Tables with more than `most_coordinates` features
    wide_rounds: int = 8
    """How many rounds they have."""
    wide_axes: int = 30
    """The most principal axes that are taken out of the features."""
    wide_even_share: float = 0.7
    """The share of a round's precision that is not aimed, since the axes need every feature."""

    # Warnings
    least_log_bayes_factor: float = 3
    """The evidence that features matter, below which the student is not shown to beat chance."""
    most_surprise: float = 50
    """The mean squared deviations of votes from their forecast, above which they disagree."""
    least_images: float = 200
    """The patients times μ that one head needs to tell even easy images apart."""

    # Speed
    most_pool_rows: int = 6_000
    """How many of the pool's records the fit reads."""
    clip_rows: int = 1_500
    """How many of those choose the clip."""
    simulated_votes: int = 20_000
    """The least number of votes drawn on them to rehearse a round."""
    most_coordinates: int = 800
    """The features beyond which a table counts as wide, and images are fitted on principal axes."""
    most_algebra: float = 1.3e9
    """The most heads times the cube of the coordinates, which a round's algebra grows with."""
    least_triangular: int = 200
    """The queries from which they are rotated into a triangular matrix."""
    large_work: float = 5e9
    """The hospitals' products in one round, from which a study has `large_rounds`."""
    large_rounds: int = 8
    """How many rounds such a study has."""
    most_dense_work: float = 2e10
    """The products in one round, beyond which each query is a single feature."""
    sampled_rounds: int = 7
    """How many rounds a study has whose first steps ask only a sample of the patients."""
    sample_growth: float = 3
    """By what factor that sample grows in each of the last rounds."""
    least_sampled: int = 40_000
    """The least patients in it."""
    patients_for_a_weight: float = 100
    """The least patients in it for each weight."""
    noise_margin: float = 3
    """By what factor its sampling variance must outweigh the noise."""

    # Momentum descent, for several classes of images
    image_rounds: int = 16
    """How many rounds it has."""
    residual_clip: float = 0.5
    """The norm at which a typical image's residuals are clipped."""
    momentum: float = 0.6
    """The share of each step that carries over to the next."""
    descent_step: float = 3.2
    """The longest step, times the largest variance in the pool."""
    logit_noise: float = 0.5
    """The most deviation that the noise of all rounds may add to a logit."""
    most_pool_weight: float = 0.5
    """The most that self-training on the pool may weigh, against the votes."""
    even_variance: float = 6e-4
    """The variance of a feature's mean votes at which it would weigh as much as they do."""
    tolerated_shift: float = 0.01
    """The squared shift of the means that halves its weight, for rows of norm 1."""
    self_training_steps: int = 2
    """How many steps it takes between two rounds."""
    walk: tuple[float, int] = (0.7, 5)
    """For smoothing its guesses over similar images: the chance of each step, and the most steps."""
