"""The `fedpate` command, with places where a test can hold it still and look inside.

FEDPATE_PROBES names a folder. A file there called `<phase>-<release>` holds the process at that
phase: it is renamed to `*.reached`, and the process waits until that is gone.
"""

import hashlib
import os
import sys
import time
from pathlib import Path

from fedpate.cli.main import main
from protocols.study.request import Request

PROBES = Path(os.environ["FEDPATE_PROBES"])


def hold(phase, release):
    if (armed := PROBES / f"{phase}-{release}").exists():
        reached = armed.rename(armed.with_suffix(".reached"))
        while reached.exists():
            time.sleep(0.02)


def note(name, data):
    with (PROBES / name).open("ab") as file:
        file.write(data)


def probe_aggregator():
    from protocols.transport.exchange import Exchange

    ask = Exchange.ask

    def asking(self, request, *words):
        hold("journaled", release := Request.from_bytes(request).release)
        replies = ask(self, request, *words)
        hold("collected", release)
        return replies

    Exchange.ask = asking


def probe_hospital():
    from teacher_node.kernel import responder
    from teacher_node.kernel.ledger import Ledger
    from teacher_node.kernel.responder import Responder

    begin, finish, answer = Ledger.begin, Ledger.finish, Responder.answer
    paced, begun = responder.paced, []

    def beginning(self, study, fingerprint, place, request):
        hold("received", place)
        begun.append(place)
        return begin(self, study, fingerprint, place, request)

    def finishing(self, study, place, *reply):
        hold("drawn", place)
        if (failure := PROBES / f"fail-{place}").exists():
            text = failure.read_text()
            failure.unlink()
            raise KeyError(text)
        return finish(self, study, place, *reply)

    def answering(self, data):
        reply, release = answer(self, data), Request.from_bytes(data).release
        note("sent", f"{release} {hashlib.sha256(reply).hexdigest()}\n".encode())
        hold("stored", release)
        return reply

    def counted(*works):
        result = paced(*works)
        (PROBES / f"counts-{begun[-1]}").write_bytes(result.total.astype("<i8").tobytes())
        return result

    Ledger.begin, Ledger.finish, Responder.answer = beginning, finishing, answering
    responder.paced = counted


if __name__ == "__main__":
    (probe_aggregator if sys.argv[1] == "aggregate" else probe_hospital)()
    main()
