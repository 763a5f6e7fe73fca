import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image

import fedpate
from learners.encoder import Encoder
from protocols.errors import InputError
from protocols.observer import Observer
from protocols.study.request import RefusedError
from protocols.study.settings import Settings
from simulations.preparing import prepare
from tests.cohorts import Federation, altered

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
STUDY = {"seed": 0, "epsilon": 50, "rounds": 2}


def bars(count, seed):
    """Noisy 16×16 images, with a bright bar in one of six places."""
    rng = np.random.default_rng(seed)
    labels, images = rng.integers(6, size=count), rng.integers(90, size=(count, 16, 16))
    for image, label in zip(images, labels, strict=True):
        (image.T if label % 2 else image)[1 + 5 * (label // 2) :][:3] += 150
    return images.astype(np.uint8), labels


@pytest.fixture(scope="module")
def hospitals():
    made = (bars(300, seed) for seed in (0, 1))
    return [fedpate.image_records(images, labels=labels) for images, labels in made]


@pytest.mark.parametrize("model", ["logistic", "cnn"])
def test_a_student_learns_classes_of_images_and_survives_saving(hospitals, model, tmp_path):
    run = fedpate.simulate(hospitals, pool=bars(120, 2)[0], teacher_model=model, **STUDY)
    run.save(tmp_path / "run")
    images, labels = bars(100, 3)
    assert (fedpate.load_student(tmp_path / "run").predict(images) == labels).mean() > 0.9
    if model == "cnn":
        refitted = fedpate.fit_student(tmp_path / "run", model="logistic")
        assert (refitted.predict(images) == labels).mean() > 0.9


def test_a_table_of_files_with_findings_charges_each_and_finds_a_broken_file(cli, tmp_path):
    images, labels = bars(400, 0)
    (tmp_path / "scans/001").mkdir(parents=True)
    for number, image in enumerate(images):
        Image.fromarray(image).save(f"scans/001/{number}.png")
    findings = np.array(["No Finding", "Mass", "Edema", "Mass|Edema", "Hernia", "Hernia|Mass"])
    table = {"Image Index": [f"{n}.png" for n in range(400)], "Finding Labels": findings[labels]}
    pd.DataFrame(table | {"Patient ID": np.arange(400) // 2}).to_csv("nih.csv", index=False)
    words = ["nih.csv", "--label=Finding Labels", "--patient=Patient ID", "--image-folder=scans"]
    study = [*words, "--epsilon=200", "--rounds=1", "--seed=0"]
    assert cli("simulate", *study, "--out=run")[0] == 0
    assert cli("simulate", *study, "--votes=rank", "--warm-rounds=0", "--out=rank")[0] == 0
    privacy = fedpate.PrivacyRecord.model_validate_json(
        (tmp_path / "rank/privacy.json").read_text()
    )
    (votes,) = (each for each in privacy.releases if each["what"] == "votes")
    assert votes["count"] == 2 * len(pd.read_csv("rank/labels.csv"))
    assert pd.read_csv("run/labels.csv").about.nunique() == 3
    assert cli("predict", "run", "nih.csv", "--image-folder=scans", "--out=p.csv")[0] == 0
    risks = pd.read_csv("p.csv").p_Hernia
    assert risks[labels >= 4].mean() > 2 * risks[labels < 4].mean()
    assert cli("student", "fit", "run", "--model=mlp")[0] == 0

    (tmp_path / "scans/001/7.png").write_bytes(b"not an image")
    status, _, err = cli("simulate", *words, "--out=other")
    assert status
    assert "7.png" in "".join(err.split())


def test_learnt_features_of_the_wrong_shape_are_refused_and_spend_nothing(hospitals):
    settings = Settings().with_options(**STUDY)
    prepared = prepare(settings, Observer(), records=hospitals, pool=bars(40, 2)[0])
    honest, fresh = Federation(prepared), Federation(prepared)
    honest.run()
    request = honest.requests[1]
    with pytest.raises(RefusedError):
        fresh.exchange(altered(request, **{"learnt/mean": np.zeros(3, np.float32)}))
    assert fresh.exchange(request) == honest.exchange(request)

    encoder = Encoder.learn(prepared.study.encoding, prepared.data.pool)
    everyone, without_one = hospitals[0], hospitals[0].take(np.arange(1, 300))
    np.testing.assert_array_equal(encoder.inputs(everyone)[1:], encoder.inputs(without_one))


def test_what_cannot_work_is_refused_before_anything_is_spent(hospitals):
    pool = bars(40, 2)[0]
    with pytest.raises(InputError, match="reads time series"):
        fedpate.simulate(hospitals, pool=pool, teacher_model="grud")
    with pytest.raises(InputError, match=r"pixels run from .* expects 0 to 1"):
        fedpate.simulate(
            fedpate.image_records(pool * 1.0, labels=np.arange(40) % 2), pool=pool / 255
        )
    fedpate.register_model("broken", lambda _: torch.nn.Linear(3, 6))
    with pytest.raises(InputError, match="failed on made-up rows"):
        fedpate.simulate(hospitals, pool=pool, teacher_model="broken")
