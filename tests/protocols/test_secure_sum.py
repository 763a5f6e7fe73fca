import numpy as np
import pytest
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from scipy import stats

from protocols.errors import InputError
from protocols.privacy.secure_sum import GarbledSumError, Masks, public_key, reply_bytes, tally

KEYS = [X25519PrivateKey.from_private_bytes(bytes([at + 1]) * 32) for at in range(6)]
ROSTER = [public_key(key) for key in KEYS]


def hidden(at, values, *, hospitals=3, study=b"study", release=0, request=b"request"):
    masks = Masks(KEYS[at], ROSTER, study)
    return masks.hide(
        np.asarray(values), among=ROSTER[:hospitals], release=release, request_hash=request
    )


@settings(derandomize=True, database=None, deadline=None, max_examples=60)
@given(
    arrays(
        np.int64,
        st.tuples(st.integers(1, 6), st.integers(0, 40)),
        elements=st.integers(-(2**55), 2**55),
    )
)
def test_masks_cancel_exactly(values):
    replies = [hidden(at, row, hospitals=len(values)) for at, row in enumerate(values)]
    assert (tally(replies, values.shape[1]) == values.sum(axis=0)).all()


@pytest.mark.parametrize("seen", [[0], [0, 1]])
def test_anything_short_of_every_reply_is_uniform(seen):
    words = sum(np.frombuffer(hidden(at, np.zeros(4000, int)), "<u8") for at in seen)
    assert stats.chisquare(np.bincount(words.view(np.uint8), minlength=256)).pvalue > 0.001


@pytest.mark.parametrize("change", [{"study": b"other"}, {"release": 1}, {"request": b"other"}])
def test_masks_are_bound_to_the_study_the_release_and_the_request(change):
    with pytest.raises(GarbledSumError, match="stays spent"):
        tally([hidden(0, [1, 2]), hidden(1, [1, 2]), hidden(2, [1, 2], **change)], 2)


def test_a_missing_or_truncated_reply_is_rejected():
    replies = [hidden(at, [1, 2]) for at in range(3)]
    for broken in (replies[:2], [*replies[:2], replies[2][:-8]]):
        with pytest.raises(GarbledSumError):
            tally(broken, 2)


def test_a_roster_with_a_repeated_absent_or_degenerate_key_is_refused():
    respelt = ROSTER[1][:-2] + f"{int(ROSTER[1][-2:], 16) | 0x80:02x}"  # X25519 ignores the top bit
    for roster in ([*ROSTER, ROSTER[1]], ROSTER[1:], [*ROSTER, "00" * 32], [*ROSTER, respelt]):
        with pytest.raises(InputError, match="roster"):
            Masks(KEYS[0], roster, b"study")


@pytest.mark.parametrize("hospitals", [1, 3])
def test_any_one_flipped_bit_is_caught(hospitals):
    first, *rest = (hidden(at, [5, 0, -7], hospitals=hospitals) for at in range(hospitals))
    for bit in range(8 * len(first)):
        flipped = (int.from_bytes(first) ^ (1 << bit)).to_bytes(len(first))
        with pytest.raises(GarbledSumError):
            tally([flipped, *rest], 3)


def as_stored_by_release_02(at, values, request):
    """Zeros followed the values, under the same masks."""
    padded = hidden(at, [*values, 0, 0], request=request)
    return padded[: reply_bytes(len(values))]


def test_a_stored_reply_with_no_checksum_is_summed_and_bares_no_other_checksum():
    """The others' checksum would tell their sum, and so the stored reply's values."""
    seen = set()
    for request in (bytes([each]) * 32 for each in range(20)):
        replies = [hidden(at, [1, 2], request=request) for at in range(2)]
        replies.append(as_stored_by_release_02(2, [10, 20], request))
        assert tally(replies, 2).tolist() == [12, 24]
        seen.add(sum(np.frombuffer(reply, "<u8") for reply in replies)[-1])
    assert len(seen) == 20
