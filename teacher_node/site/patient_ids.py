"""Whether a study's patient column really names patients.

The coordinator chooses that column. Were it a visit number, one patient would reach several
teachers, and would look new to the lifetime budget.
"""

import numpy as np

from protocols.records.read.headers import folded
from protocols.records.records import Records
from protocols.study.settings import Data, Settings
from protocols.study.study import Study
from teacher_node.data_checks import unnamed_patient_ids
from teacher_node.site.approved import approved_studies
from teacher_node.site.dataset import Dataset
from teacher_node.site.folder import Site


def other_patient_ids(site: Site, study: Study, records: Records) -> list[str]:
    """Columns that seem to tie several of the study's units together.

    Only the hospital's own `confirm` list can clear one, since the guarantee rests on it. Nor
    has a formula any say: the search covers the file's own rows and columns.
    """
    made = study.cohort.outcome_columns if study.cohort.from_events else []
    records = (records.unfiltered or records).without(*study.cohort.derive, *made)
    if column := study.data.patient:
        records = records.take(np.flatnonzero(~records.ids(column).duplicated()))
    return unnamed_patient_ids(records, Data(confirm=site.config.confirm))


def changed_patient_column(site: Site, study: Study, dataset: Dataset) -> list[str]:
    """The ids must come from site.toml's `patient`, or else from where earlier studies' did."""
    if (column := _source(study, dataset)) is None:
        return []
    usual = site.config.patient
    if usual is None:
        with site.ledger() as ledger:
            studies = approved_studies(site, ledger)
        charged = [each for each in studies if each.state not in ("refunded", "missing")]
        earlier = (_source(each.summary().settings, each.dataset()) for each in reversed(charged))
        usual = next(filter(None, earlier), column)
    if folded(column) == folded(usual):
        return []
    return [
        f"The study takes patient ids from column {column!r}, but this hospital's are in "
        f"{usual!r}, so the lifetime budget would not follow its patients. If the same ids now "
        "have a new heading, give it as `patient` in site.toml."
    ]


def _source(study: Settings, dataset: Dataset) -> str | None:
    if (name := study.data.patient) is None:
        return None
    mapped = {folded(key): local.source for key, local in dataset.columns.items()}
    return mapped.get(folded(name)) or name
