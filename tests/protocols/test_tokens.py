"""A record's bag of tokens, and the frozen network's vector for its note."""

import hashlib

import numpy as np
import pandas as pd
import pytest
import torch
from safetensors.torch import save
from scipy import sparse

from learners.text_encoder import LAYERS, PIECE, TextEncoder
from learners.tokens import MadeUpTokens, TokenInputs
from protocols.errors import InputError
from protocols.records.encode.token_fitting import code_source, token_parts
from protocols.records.encode.tokens import CHECKS, Categories, Level, TokenEncoding, Words, hashed
from protocols.records.hourly import Hourly, packed
from protocols.records.records import Records
from student.tokens.counts import TokenPool
from student.tokens.covariance import Covariance
from student.tokens.naming import public_names

ODD = ["", None, "\0", "...", 3.0, "ß" * 5_000, "x\r\n\t'y\" 🙂", "NA", "no", "İ ǅ ﬁ"]
LEVELS = Level(buckets=999), Level(width=-2, shortest=3, buckets=99)
SOURCES = (
    Words(columns=("note",), usual=5, levels=LEVELS),
    Words(columns=("note",), pairs=True),
    Categories(columns=("note",), levels=LEVELS),
)


def notes(*cells):
    return Records(pd.DataFrame({"note": pd.Series(cells, dtype=object)}), "notes")


@pytest.mark.parametrize(
    ("note", "words"),
    [
        ('Said "FEVER",\nfever; 38.5 °C', {"said", "fever", "38,5", "c"}),
        ("No cough or rash, but pain", {"no", "no:cough", "no:or", "no:rash", "pain"}),
        ("Боль в груди. बुखार है", {"боль", "в", "груди", "बुखार", "है"}),
        ("発熱あり", {"発", "熱", "あ", "り"}),
    ],
)
def test_words_in_any_script(note, words):
    (named,) = SOURCES[0].named(notes(note))
    assert set(named.names) == words


def test_no_cell_fails_and_a_bag_follows_from_its_own_record():
    tokens, cells = TokenEncoding(sources=SOURCES, scores=("score",)), [*ODD, "not well", "fever"]
    together = tokens.bag(notes(*cells))
    for row, cell in enumerate(cells):
        assert (tokens.bag(notes(cell)) != together[[row]]).nnz == 0
    empty = TokenInputs.of(notes(), tokens, "cpu")
    assert empty.among(np.arange(5), np.arange(0)).shape == (0, 5)


@pytest.mark.parametrize(
    ("name", "prefixes"),
    [
        ("icd10cm//e{:03}.9", ["icd10cm//e123", "icd10cm//e12"]),
        ("dx 4{:03}1", ["dx 412"]),
        ("4300{:03}", []),
    ],
    ids=["MEDS", "ICD-9 without dots", "OMOP's concept ids"],
)
def test_prefixes_are_used_where_codes_have_them(name, prefixes):
    names = [name.format(n) for n in range(300)] + [name.format(7) + "1"]
    rows = np.arange(len(names))
    hourly = Hourly.of(len(rows), names, packed(rows, rows, 0 * rows), np.full(len(rows), np.nan))
    levels = code_source(Records(pd.DataFrame(index=rows), "pool", hourly), []).levels[1:]
    assert [level.token(names[123]) for level in levels] == prefixes


def test_a_name_that_shares_both_hashes_with_a_common_word_is_not_public():
    level, pool = Level(buckets=2**14), notes(*["sepsis"] * 5, "Mr Wpoidkzz")
    tokens = TokenEncoding(sources=(Words(columns=("note",), levels=(level,)),), scores=("score",))
    (place,) = set(hashed(["sepsis", "wpoidkzz"], level.buckets))
    rows = TokenPool(TokenInputs.of(pool, tokens, "cpu"), np.arange(6), np.arange(6))
    names = public_names(tokens, pool, rows, {}, np.array([place // CHECKS]))
    assert names[["token", "holders"]].to_numpy().tolist() == [["sepsis", 5]]


def test_a_rehearsal_reads_one_long_record_whatever_the_study_calls_usual():
    source = Words(columns=("note",), usual=0.001, levels=LEVELS)
    tokens, rows = TokenEncoding(sources=(source,) * 3, scores=("score",)), np.arange(200)
    made_up = MadeUpTokens.like(tokens, len(rows), np.random.default_rng(0))
    sizes = np.diff(made_up.among(np.arange(9), rows).indptr)
    real = tokens.bag(notes(" ".join(f"w{n}" for n in range(10_000))))
    assert sizes[0] >= real.nnz and sizes[1:].max() == 1


def test_the_covariance_of_a_rare_code_and_its_prefix_follows_from_the_name():
    levels = Level(buckets=999), Level(width=3, shortest=3, buckets=99)
    tokens = TokenEncoding(sources=(Categories(columns=("note",), levels=levels),), scores=("s",))
    pool, means = notes("I21.4", "x"), np.array([0.01, 0.03])
    buckets = np.r_[hashed(["i21.4"], 999) // CHECKS, 999 + hashed(["i21"], 99) // CHECKS]
    parts = token_parts(tokens, pool)
    covariance = Covariance(
        np.zeros((300, 0)),
        sparse.csr_array((300, 2)),
        means=means,
        holders=np.zeros(2, int),
        levels=np.arange(2),
        parts=parts[buckets][:, buckets],
    )
    exact = np.minimum.outer(means, means) - np.outer(means, means)
    assert parts.nnz == 1
    np.testing.assert_allclose([covariance @ each for each in np.eye(2)], exact, rtol=0.03)


@pytest.fixture
def pins(tmp_path, monkeypatch):
    """Those of a narrow network with random weights, in place of the published files."""
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "fever", "cough", "##ing", ""]
    shapes = {
        f"embeddings.{name}_embeddings": (PIECE, 384) for name in ("word", "position", "token_type")
    }
    shapes["embeddings.LayerNorm"] = (384,)
    for layer in (f"encoder.layer.{at}" for at in range(LAYERS)):
        shapes |= {
            f"{layer}.attention.self.{name}": (12, 384) for name in ("query", "key", "value")
        }
        shapes[f"{layer}.intermediate.dense"] = (12, 384)
        for part in ("attention.output", "output"):
            shapes |= {f"{layer}.{part}.dense": (384, 12), f"{layer}.{part}.LayerNorm": (384,)}
    generator, weights = torch.Generator().manual_seed(0), {}
    for name, shape in shapes.items():
        own = torch.randn(shape, generator=generator) / 20 + (len(shape) == 1)
        weights |= {f"{name}.weight": own, f"{name}.bias": torch.zeros(shape[0])}
    files = {"model.safetensors": save(weights), "vocab.txt": "\n".join(words).encode()}
    for name, content in files.items():
        (tmp_path / name).write_bytes(content)
    monkeypatch.setenv("FEDPATE_MINILM", str(tmp_path))
    return [hashlib.sha256(each).hexdigest() for each in files.values()]


def test_the_encoder_reads_all_of_a_long_note_and_each_note_alone(pins):
    encoder, long = TextEncoder("minilm", pins, "cpu"), "fever " * 300
    assert encoder.pieces("Coughing, FÉVER") == [[2, 5, 6, 1, 4, 3]]
    assert [len(each) for each in encoder.pieces(long)] == [102] * 3
    cells = [long + "fever", long + "cough", "", "cough", "\0 発熱"]
    together = encoder(cells)
    assert (together[0] != together[1]).any() and not together[2].any()
    assert (encoder(cells[1:2]) == together[1]).all() and (encoder(["cough"]) == together[3]).all()
    assert encoder([]).shape == (0, 384)


def test_notes_that_differ_only_after_a_null_character_stay_apart(pins):
    encoder, cells = TextEncoder("minilm", pins, "cpu"), ["\0 fever", "", "cough\0 fever", "cough"]
    assert (encoder(cells) == np.vstack([encoder([each]) for each in cells])).all()


def test_the_encoder_refuses_other_files_than_those_pinned(pins):
    with pytest.raises(InputError, match="not the minilm that the study was made with"):
        TextEncoder("minilm", pins[::-1], "cpu")
