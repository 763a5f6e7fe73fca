import numpy as np
import pytest
from safetensors.numpy import load, save
from scipy import ndimage
from sklearn.datasets import load_digits
from sklearn.linear_model import RidgeClassifier

from learners.images.vectors import learn_vectors, learnt_shapes, vectors
from learners.neighbours import NeighbourGraph
from protocols.records.images.fitting import fit_images
from protocols.records.images.pictures import Pictures
from protocols.records.images.settings import ImageSettings


def learn(pool):
    encoding = fit_images(Pictures.of(pool), ImageSettings())
    learnt = learn_vectors(encoding.rows(Pictures.of(pool)), seed=0, device="cpu")
    assert learnt_shapes(encoding) == {name: each.shape for name, each in learnt.items()}
    return encoding, load(save(learnt))


def features(images, encoding, learnt):
    return vectors(encoding.rows(Pictures.of(images)), learnt, device="cpu")


@pytest.fixture(scope="module")
def digits():
    data = load_digits()
    images = ndimage.zoom(data.images[:400] / 16, (1, 2, 2), order=1)
    return images, data.target[:400], *learn(images)


def test_a_few_labels_go_further_than_on_pixels(digits):
    images, labels, *learnt = digits
    ours, pixels = (
        RidgeClassifier().fit(rows[:30], labels[:30]).score(rows[30:], labels[30:])
        for rows in (features(images, *learnt), images.reshape(400, -1))
    )
    assert ours > max(pixels, 0.85)


def test_neighbours_correct_each_other(digits):
    images, labels, *learnt = digits
    mistaken = np.where(np.arange(400) % 4, labels, (labels + 1) % 10)
    graph = NeighbourGraph(features(images, *learnt))
    smoothed = graph.smoothed(np.eye(10)[mistaken], 0.9, 30)
    np.testing.assert_allclose(smoothed.sum(axis=1), 1, atol=1e-5)
    assert np.mean(smoothed.argmax(axis=1) == labels) > 0.93


@pytest.mark.parametrize("contrast", [0, 1])
def test_large_colour_images_and_a_tiny_pool(contrast):
    pool = contrast * np.random.default_rng(0).random((6, 50, 40, 3))
    found = features(pool, *learn(pool))
    assert found.shape == (6, 3)
    assert np.isfinite(found).all()


@pytest.mark.parametrize("count", [5, 7, 11, 40])
def test_not_even_rounding_depends_on_the_other_images(digits, count):
    images, _, encoding, learnt = digits
    cut = (
        encoding.model_copy(update={"features": count}),
        learnt | {"axes": learnt["axes"][:, :count]},
    )
    whole = features(images[:150], *cut)
    np.testing.assert_allclose(np.mean(whole**2, axis=1), 1, rtol=1e-4)
    assert np.array_equal(features(images[1:150], *cut), whole[1:])
    assert np.array_equal(features(images[[9, 9, 3]], *cut), whole[[9, 9, 3]])
