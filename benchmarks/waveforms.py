"""Students of made-up 12-lead waveforms, against cnn1d without privacy: python -m benchmarks.waveforms

Each record is 500 samples of heartbeats, at a rate and phase of its own, with wander and noise.
"""

import argparse
import warnings

import numpy as np
import pandas as pd
from sklearn.metrics import roc_auc_score

import fedpate
from benchmarks.manual import add_write_option, publish
from learners.devices import CPU
from learners.examples import Examples
from learners.prediction import predict_logits
from learners.settings import plain_training
from learners.training import train

LEADS, SAMPLES, HERTZ = 12, 500, 100
SIGNS = ("raised", "wide", "flutter", "spike", "order")
STUDENTS = {
    "logistic": {},
    "cnn1d": {"student_model": "cnn1d"},
    "dp-sgd": {"teacher_model": "cnn1d", "student_model": "cnn1d", "teachers": "dp-sgd"},
    "ensemble": {"votes": "rank"},
}


def waveforms(count: int, sign: str, seed: int = 0) -> tuple[np.ndarray, np.ndarray]:
    """Return (count, 12, 500) millivolts, and who is ill. The ill, a third, have more of the `sign`."""
    generator = np.random.default_rng(seed)
    ill = generator.random(count) < 1 / 3

    def draw(mean: float, spread: float, *shape: int) -> np.ndarray:
        return mean + spread * generator.standard_normal((count, *shape), np.float32)

    def wave(times: np.ndarray, at: object, width: object) -> np.ndarray:
        return np.exp(-0.5 * ((times - at) / width) ** 2)

    seconds, period = np.arange(SAMPLES, dtype=np.float32) / HERTZ, draw(0.85, 0.1, 1)
    beat = (seconds + draw(0, 5, 1)) % period
    degree = (ill[:, None] + draw(0, 0.3, 1)).clip(0)
    width = 0.015 * draw(1, 0.08, 1) * (1 + 0.4 * degree * (sign == "wide"))
    extra = {
        "raised": 0.15 * wave(beat, 0.33, 0.05),
        "wide": 0 * beat,
        "flutter": 0.08 * np.sin(2 * np.pi * draw(5, 0.4, 1) * seconds + draw(0, 5, 1)),
        "spike": 0.6 * wave(seconds, generator.uniform(0.3, 4.7, (count, 1)), 0.04),
        "order": 0.1 * (wave(beat, 0.62, 0.02) - wave(beat, 0.67, 0.02)),
    }[sign]
    degree = 2 * degree - 1 if sign == "order" else degree  # which of two waves comes first
    wander = np.sin(draw(1.5, 0.5, 1) * seconds + draw(0, 5, 1))
    parts = wave(beat, 0.1, 0.025), wave(beat, 0.25, width), wave(beat, 0.48, 0.05), wander
    sources = np.stack([*parts, degree * extra], 1, dtype=np.float32)
    axes = np.random.default_rng(12).normal(0, [0.12, 1, 0.3, 0.1, 0], (LEADS, 5))
    gains = axes + draw(0, 1, LEADS, 5) * [0.03, 0.2, 0.08, 0.1, 0]
    gains[:, 6:9, 4] = 1
    values = gains.astype(np.float32) @ sources
    values += draw(0, 0.1, LEADS, SAMPLES)
    return values, ill.astype(int)


def without_privacy(
    run: fedpate.Run, records: object, labels: np.ndarray, test: object
) -> np.ndarray:
    """Return the test records' scores from cnn1d, trained on the labels and on shifted copies."""
    encoder = run.student.encoder
    model = encoder.architecture("cnn1d", run.student.outcome)
    inputs = encoder.inputs(records, "cnn1d")[np.arange(len(labels))]
    training = plain_training(model, rows=len(labels))
    examples = Examples(inputs=inputs, targets=labels, augment=encoder.encoding.arrays.shifted)
    weights = train(model, examples, training, device=CPU)
    return predict_logits(model, weights, encoder.inputs(test, "cnn1d"), device=CPU) @ [-1, 1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--signs", nargs="+", choices=SIGNS, default=SIGNS)
    parser.add_argument("--students", nargs="+", choices=STUDENTS, default=["logistic", "cnn1d"])
    parser.add_argument("--patients", type=int, default=10_000)
    parser.add_argument("--pool", type=int, default=1_000)
    parser.add_argument("--seed", type=int, default=0)
    add_write_option(parser)
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    rows = []
    for sign in options.signs:
        (values, labels), (pool, _), (test, truth) = (
            waveforms(count, sign, 3 * options.seed + at)
            for at, count in enumerate((options.patients, options.pool, 3_000))
        )
        test, row = fedpate.array_records(test), {"Sign": sign}
        records = fedpate.array_records(values, labels=labels)
        for name in options.students:
            run = fedpate.simulate(
                records, pool=pool, epsilon=3.54, seed=options.seed, **STUDENTS[name]
            )
            row[f"`{name}`"] = f"{roc_auc_score(truth, run.student.predict_proba(test)[:, 1]):.3f}"
            if run.student.model.base:
                row[f"Share of `{name}` kept"] = f"{run.student.model.share:.2f}"
        scores = without_privacy(run, records, labels, test)
        rows.append(row | {"`cnn1d` without privacy": f"{roc_auc_score(truth, scores):.3f}"})
        print(rows[-1], flush=True)
    publish(pd.DataFrame(rows), "arrays.md", "waveforms", write=options.write)


if __name__ == "__main__":
    main()
