"""Trying a study's models on this machine, before any record depends on them."""

import logging

from learners.encoder import Encoder
from learners.specs import model_spec
from protocols.study.study import Study

log = logging.getLogger(__name__)

TRIAL_NOTE = "a " * 126  # It fills the longest piece that a text encoder reads.


def check_models(study: Study, device: str, patients: int | None = None) -> str:
    """Run the study's models on made-up rows, and return the device that the study is to use.

    After approval, a model that fails must do so in silence. `patients` is this hospital's declared
    size, which shapes its batches, and by default the largest one's.
    """
    teacher, images = study.method.teacher_model, study.encoding.images
    models = {study.student_model: False, teacher: study.method.teachers == "dp-sgd"}
    if (tokens := study.encoding.tokens) and tokens.encoder:
        from learners.text_encoder import text_encoder

        text_encoder(tokens.encoder, tokens.pins, device)([TRIAL_NOTE])
    if not images and device != "cuda" and all(model_spec(name).linear for name in models):
        return device  # without importing torch
    from learners.devices import CPU, choose_device, device_name
    from learners.images.backbones import frozen_backbone
    from learners.networks.lookup import device_for
    from learners.teachers.networks import check_votes
    from learners.training import check_model
    from protocols.records.images.backbones import PRETRAINED
    from protocols.study.methods.networks import NetworkVotes

    encoder = Encoder(study.encoding)
    built = {name: encoder.architecture(name, study.outcome) for name in models}
    where = device_for(built.values(), device)
    log.info("Study %.8s: its models run on %s.", study.id, device_name(where))
    for name in sorted({images.backbone, *images.pins} & set(PRETRAINED)) if images else ():
        frozen_backbone(name, images.pins.get(name) if images else None, where)
    for name, private in models.items():
        if where != CPU or not model_spec(name).stacked:
            check_model(built[name], private=private, device=where)
    if study.steps(NetworkVotes):
        declared = patients or max(each.patients for each in study.hospitals)
        most_rows = study.data.most_rows or 1
        check_votes(built[teacher], declared=declared, most_rows=most_rows, device=where)
    return device if where == choose_device(device) else "cpu"
