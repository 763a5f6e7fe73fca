"""A hospital answers each planned release once: clipped, noised, masked, and in its ledger first."""

from dataclasses import replace

import numpy as np
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey

from protocols.privacy.noise import Entropy
from protocols.privacy.secure_sum import Masks, public_key
from protocols.study.request import Refusal, RefusedError, Request, digest
from protocols.study.study import Study
from teacher_node.kernel.cohort import Cohort
from teacher_node.kernel.ledger import Ledger
from teacher_node.kernel.pacing import MARGIN, made_up_cohort, paced
from teacher_node.kernel.work import Context, Handler, bounded_work


class Responder:
    """One hospital in one approved study.

    Args:
        handler: Works out each patient's part of a step. It is not trusted to bound them.
        entropy: What the noise is derived from. At a hospital it follows from the hospital's secret
            and the pinned data, so that it outlives the process and the ledger.
        hide_time: Hold each reply back, so that its time does not tell whom the study selects.
        rows: About how many rows the hospital says that it has, if more than its declared patients.
        nonce: The approval's, if it has one.
    """

    def __init__(
        self,
        study: Study,
        cohort: Cohort,
        *,
        handler: Handler,
        key: X25519PrivateKey,
        ledger: Ledger,
        entropy: Entropy,
        device: str,
        hide_time: bool = True,
        rows: int | None = None,
        nonce: bytes | None = None,
    ) -> None:
        self._handler, self._nonce = handler, nonce
        self._study, self._cohort, self._ledger, self._device = study, cohort, ledger, device
        self._masks = Masks(key, [each.key for each in study.hospitals], study.fingerprint)
        own = public_key(key)
        self._place = [each.key for each in study.hospitals].index(own)
        self._hospital = study.hospitals[self._place]
        self._entropy = entropy.child("hospital", self._hospital.name)
        self._made_up = None
        if hide_time:
            self._made_up = made_up_cohort(
                study,
                self._entropy.child("rehearsal"),
                patients=self._hospital.patients,
                rows=rows or 0,
            )
            cohort.room_for = self._made_up.room_for = (MARGIN - 1) * len(self._made_up)
            cohort.load(device)

    def answer(self, data: bytes) -> bytes:
        """Return the masked reply to a request, or raise `RefusedError`."""
        study, request, request_hash = self._study, Request.from_bytes(data), digest(data)
        if request.study != study.fingerprint:
            raise RefusedError(Refusal.UNKNOWN_STUDY)
        if request.release not in range(len(study.plan)):
            raise RefusedError(Refusal.NOT_PLANNED)
        named = study.taking_part(set(request.absent))
        if len(named) < study.quorum or self._place in request.absent:
            raise RefusedError(Refusal.WRONG_HOSPITALS)
        place, step = request.release, study.plan[request.release]
        entropy = self._bound(self._entropy.child("release", place), request_hash)
        trainings = [at for at, each in enumerate(study.plan[:place]) if each.trains_teachers]
        trained = self._ledger.teachers(study.id, trainings[0]) if trainings else None
        if self._nonce and not step.trains_teachers:
            # Whatever else shapes the reply is quoted, so that one mask never covers two replies.
            required = [self._nonce, *(self._ledger.request(study.id, at) for at in trainings)]
            if not all(each in request.quoted for each in required):
                raise RefusedError(Refusal.OTHER_APPROVAL)
        context = Context(study, self._hospital, self._cohort, self._device, entropy, trained)
        work = bounded_work(self._handler, step, request, context)
        if stored := self._ledger.begin(study.id, study.fingerprint, place, request_hash):
            return stored
        if self._made_up is not None:
            rehearsal = replace(context, cohort=self._made_up)
            result = paced(work, bounded_work(self._handler, step, request, rehearsal))
        else:
            result = work()
        stream = self._bound(entropy, np.asarray(result.total, "<i8").tobytes()).stream()
        summed = [self._hospital] if step.stands_alone else named
        reply = self._masks.hide(
            step.noised(result.total, study.shares_among(len(summed)), stream),
            among=[each.key for each in summed],
            release=place,
            request_hash=request_hash,
        )
        return self._ledger.finish(study.id, place, reply, result.teachers)

    def _bound(self, entropy: Entropy, fact: bytes) -> Entropy:
        """Return `entropy` bound to a request or a sum, so that one noise never covers two.

        A seeded simulation has no guarantee. Its noise stays the same when its data is changed.
        """
        return (
            entropy if self._study.running.seed is not None else entropy.child(digest(fact).hex())
        )
