"""Codes and words for the drift audit, and for baselines that are not linear."""

import numpy as np
from scipy import linalg

from learners.encoder import Encoder
from learners.tokens import TokenInputs, TokenModel
from protocols.records.encode.token_fitting import score_columns
from protocols.records.records import Records

MOST_TOKENS, RAREST = 500, 0.01
VECTOR_SCALE = 0.25  # so that a number of a note's vector varies as much as a common token


def with_common_tokens(encoder: Encoder, pool: Records) -> Encoder:
    """Return it with a feature for each of the pool's commonest tokens, in place of their scores.

    Each number of a frozen network's vectors is a feature too.
    """
    encoding = encoder.encoding
    if not (tokens := encoding.tokens):
        return encoder
    inputs = TokenInputs.of(pool, tokens, encoder.device)
    means = inputs.among(np.arange(tokens.buckets), np.arange(len(pool))).mean(axis=0)
    count, width = np.clip((means >= RAREST).sum(), 1, MOST_TOKENS), inputs.vectors.shape[1]
    own = linalg.block_diag(np.eye(count), np.zeros((0, 1)), VECTOR_SCALE * np.eye(width))
    model = TokenModel(np.sort(np.argsort(-means)[:count]), own[:, :count], own[:, count:])
    columns = score_columns(tokens.sources, list(map(str, range(len(own)))))
    changes = {
        "columns": (*encoding.columns[: -len(tokens.scores)], *columns),
        "tokens": tokens.model_copy(update={"scores": tuple(each.name for each in columns)}),
    }
    return Encoder(
        encoding.model_copy(update=changes), encoder.learnt | model.arrays, encoder.device
    )
