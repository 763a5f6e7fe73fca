"""Adding a study's codes and words to the encoding of its columns."""

from collections.abc import Collection, Mapping, Sequence

from protocols.errors import InputError, raise_problems
from protocols.observer import Observer
from protocols.records.encode import token_fitting
from protocols.records.encode.column_types import ColumnSetting
from protocols.records.encode.study import Encoding
from protocols.records.encode.tokens import Categories, Codes, TokenEncoding, Words
from protocols.records.events.fitting import has_codes
from protocols.records.images.backbones import TEXT_ENCODERS
from protocols.records.read.headers import matching
from protocols.records.records import Records
from protocols.study.settings import MethodSettings, Settings
from student.tokens.naming import dictionary_digest, read_dictionary

LEAST_WORDS = 0.5  # that a note of the pool has on average


def reads_tokens(method: MethodSettings) -> bool:
    """Return whether it has a real pool, and a budget for sums. A trusted party's labels take all."""
    sums = method.mechanism in ("laplace", "skellam") or method.votes == "graded"
    return sums and method.queries == "pool"


def text_columns(
    settings: Settings, pool: Records, allowed: Collection[str], observer: Observer
) -> list[str]:
    """Return the columns that `--text` names. Each must be `allowed` as a feature."""
    data, problems = settings.data, []
    for pattern in data.text:
        if not matching(pool.table.columns, [pattern]):
            problems.append(f"--text {pattern!r} matches no column of {pool.source}.")
        elif not matching(allowed, [pattern]):
            problems.append(f"--text {pattern!r} names an id, an outcome or an ignored column.")
    if data.text_encoder and not data.text:
        problems.append("--text-encoder reads the columns that --text names. Name one.")
    if data.text and not reads_tokens(settings.method):
        problems.append("--text needs --queries pool, and Laplace or Skellam noise.")
    raise_problems(problems)
    if names := matching(allowed, data.text):
        observer.notice(
            f"The pool's notes in {', '.join(map(repr, names))} are not protected. Hospitals get no "
            "note, but they get hashes of the words that several of its patients have, and the "
            "report may show such words. labelled_pool.csv holds the notes: keep it as you do the pool."
        )
    return names


def named_columns(settings: Settings) -> list[str]:
    """Return the columns whose own effect or groups the study asks for. None becomes tokens."""
    method = settings.method
    contrasted = (each.rpartition("=")[0] for each in method.contrasts)
    return [*filter(None, [method.exposure]), *contrasted, *method.groups]


def with_tokens(
    encoding: Encoding,
    settings: Settings,
    pool: Records,
    *,
    texts: Sequence[str],
    stated: Mapping[str, ColumnSetting],
    observer: Observer,
) -> Encoding:
    """Return it with a score of any notes and codes, in place of the columns that hold them."""
    listed = {name for name, own in stated.items() if own.categories}
    kept = listed | set(matching(stated, named_columns(settings)))
    columns = [each for each in encoding.static.columns if each.name not in kept]
    categories = token_fitting.category_sources(pool, columns)
    words = token_fitting.word_sources(pool, texts)
    sources: list[Codes | Categories | Words] = [*categories, *words]
    if encoding.events and pool.hourly and has_codes(pool.hourly, encoding.events):
        sources.append(token_fitting.code_source(pool, [e.name for e in encoding.events.variables]))
    if not sources:
        if settings.files.dictionary:
            observer.notice("--dictionary is not used: the study reads no codes as tokens.")
        return encoding
    for each in words:
        if not each.pairs and each.usual < LEAST_WORDS:
            raise InputError(f"Column {each.columns[0]!r} of {pool.source} holds hardly any words.")
    if dropped := [name for each in categories if not each.flagged for name in each.columns]:
        observer.notice(
            f"The many codes in {', '.join(map(repr, dropped))} are learnt as one score, and have no "
            "effects of their own."
        )
    scores = token_fitting.score_columns(sources, settings.declared_outcome().heads)
    if taken := matching(pool.table.columns, [each.name for each in scores]):
        raise InputError(f"The study makes a column named {taken[0]!r}. Rename the pool's.")
    encoder, dictionary = settings.data.text_encoder, settings.files.dictionary
    tokens = TokenEncoding(
        sources=tuple(token_fitting.within_limit(sources)),
        scores=tuple(each.name for each in scores),
        encoder=encoder,
        pins=tuple(each.fetch() for each in TEXT_ENCODERS[encoder]) if encoder else (),
        dictionary=dictionary_digest(read_dictionary(dictionary)) if dictionary else None,
    )
    own = (each for each in encoding.columns if each.name not in dropped)
    return encoding.model_copy(update={"columns": (*own, *scores), "tokens": tokens})
