"""Codes and words, which every model reads as the scores that rounds have learnt for them."""

from collections.abc import Iterable

import numpy as np
import pandas as pd

from learners.modalities.modality import Modality, Scrutiny
from learners.specs import Shapes
from learners.tokens import NAMES, MadeUpTokens, TokenInputs, TokenModel
from protocols.arrays import Floats, Ints
from protocols.records.encode.token_fitting import token_doubts
from protocols.records.encode.tokens import TokenEncoding
from protocols.records.faults import CheckResult
from protocols.records.read.headers import select
from protocols.records.records import Records


class Tokens(Modality):
    learnt_names = NAMES

    @property
    def tokens(self) -> TokenEncoding:
        assert self.encoding.tokens
        return self.encoding.tokens

    def check(self, records: Records, scrutiny: Scrutiny) -> CheckResult:
        select(records.table, self.tokens.columns, records.source)
        return CheckResult([], token_doubts(self.tokens, records) if scrutiny.doubts else [])

    def contents(self, records: Records, rows: Ints) -> Iterable[bytes]:
        return self.tokens.contents(records.take(rows))

    def made_up(self, records: Records, generator: np.random.Generator) -> Records:
        cells = pd.Series("made up", records.table.index, object)
        absent = [name for name in self.tokens.columns if not records.has(name)]
        records = records.with_columns(dict.fromkeys(absent, cells))
        records.memo[self.tokens] = MadeUpTokens.like(self.tokens, len(records), generator)
        return records

    def load(self, records: Records) -> None:
        TokenInputs.of(records, self.tokens, self.device)

    def learnt_shapes(self) -> Shapes:
        TokenModel.read(self.learnt, self.tokens)
        return {name: self.learnt[name].shape for name in NAMES if name in self.learnt}

    def learnt_features(self, records: Records, *, lenient: bool = False) -> Floats:
        inputs = TokenInputs.of(records, self.tokens, self.device)
        return TokenModel.read(self.learnt, self.tokens).scores(inputs)
