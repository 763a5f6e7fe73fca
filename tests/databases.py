"""PostgreSQL and MariaDB servers on loopback, with default settings and a folder of their own."""

import io
import os
import shutil
import socket
import subprocess
import tempfile
import time
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import pandas as pd

# Debian keeps servers off the path.
PATH = os.pathsep.join(
    [*map(str, Path("/usr/lib/postgresql").glob("*/bin")), "/usr/sbin", os.environ["PATH"]]
)
USER = "nobody" if os.name == "posix" and os.geteuid() == 0 else None  # Neither may run as root.


class NotInstalledError(Exception):
    pass


class QueryError(Exception):
    pass


@dataclass
class Server:
    """`client` reads SQL, and prints tab-separated rows. `mark` goes around a name."""

    client: list[str]
    mark: str
    pid: int

    def run(self, sql):
        done = subprocess.run(self.client, input=sql, capture_output=True, encoding="utf-8")
        if done.returncode:
            raise QueryError(done.stderr[-500:])
        return done.stdout

    def query(self, sql):
        return pd.read_csv(io.StringIO(self.run(sql)), sep="\t")

    def load(self, table):
        """Make it the table `records`, with numbers as doubles and the rest as text."""
        kinds = ["DOUBLE PRECISION" if each.kind in "fi" else "TEXT" for each in table.dtypes]
        names = (self.mark + name.replace(self.mark, 2 * self.mark) + self.mark for name in table)
        columns = ", ".join(map(" ".join, zip(names, kinds, strict=True)))
        rows = [f"({', '.join(map(self._literal, row))})" for row in table.to_numpy(object)]
        inserts = (", ".join(rows[at : at + 500]) for at in range(0, len(rows), 500))
        self.run(
            f"DROP TABLE IF EXISTS records; CREATE TABLE records ({columns});\n"
            + "".join(f"INSERT INTO records VALUES {each};\n" for each in inserts)
        )

    def _literal(self, cell):
        text = str(cell).replace("\\", "\\\\") if self.mark == "`" else str(cell)
        return "NULL" if pd.isna(cell) else "'" + text.replace("'", "''") + "'"


@contextmanager
def postgres():
    initdb, server, psql = _programs("initdb", "postgres", "psql")
    with _folder() as folder:
        first = [
            initdb,
            "-D",
            folder,
            "-U",
            "tester",
            "-E",
            "UTF8",
            "--locale=C.UTF-8",
            "--no-sync",
        ]
        subprocess.run(first, user=USER, cwd=folder, check=True, capture_output=True)
        port = _free_port()
        command = [server, "-D", folder, "-h", "127.0.0.1", "-p", port, "-k", folder]
        address = f"postgresql://tester@127.0.0.1:{port}/postgres?client_encoding=UTF8"
        client = [psql, "-Xq", "--csv", "-P", "csv_fieldsep=\t", "-v", "ON_ERROR_STOP=1", address]
        with _serving(command, folder, client, '"') as running:
            yield running


@contextmanager
def mariadb():
    server, client = _programs("mariadbd", "mariadb")
    with _folder() as folder:
        port = f"--port={_free_port()}"
        command = [
            server,
            "--no-defaults",
            f"--datadir={folder}",
            f"--socket={folder}/socket",
            port,
        ]
        command += ["--bind-address=127.0.0.1", "--skip-grant-tables"]
        own = [
            client,
            "--no-defaults",
            "-Br",
            "-h127.0.0.1",
            port,
            "--default-character-set=utf8mb4",
        ]
        with _serving(command, folder, own, "`") as running:
            running.run("CREATE DATABASE tests CHARACTER SET utf8mb4")
            running.client.append("tests")
            yield running


SERVERS = {"postgres": postgres, "mysql": mariadb}


def _programs(*names):
    if not all(found := [shutil.which(name, path=PATH) for name in names]):
        raise NotInstalledError(f"It needs {', '.join(names)}.")
    return found


@contextmanager
def _folder():
    with tempfile.TemporaryDirectory() as folder:
        if USER:
            shutil.chown(folder, USER)
        yield folder


def _free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return str(probe.getsockname()[1])


@contextmanager
def _serving(command, folder, client, mark):
    log = Path(folder, "log")
    with (
        log.open("w") as out,
        subprocess.Popen(command, user=USER, cwd=folder, stdout=out, stderr=out) as process,
    ):
        try:
            while subprocess.run(client, input=b"SELECT 1", capture_output=True).returncode:
                assert process.poll() is None, log.read_text()
                time.sleep(0.2)
            yield Server(client, mark, process.pid)
        finally:
            process.terminate()
