"""An isolated MongoDB. It must start before FiftyOne is imported, which would connect to any running database."""

import atexit
import os
import socket
import subprocess
import tempfile
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path

import pymongo


def find_free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@contextmanager
def run_mongod(directory, port, max_open_files=None):
    program = Path(find_spec("fiftyone").origin).parent / "db" / "bin" / ("mongod.exe" if os.name == "nt" else "mongod")
    if not program.exists():
        raise SystemExit("FiftyOne has no MongoDB. Run `dualmem doctor --install-mongodb`.")
    (directory / "db").mkdir(exist_ok=True)
    command = [program, "--dbpath", directory / "db", "--port", str(port), "--bind_ip", "127.0.0.1"]
    if os.name != "nt":
        command.append("--nounixsocket")
    if max_open_files:
        command = ["sh", "-c", f'ulimit -n {max_open_files} && exec "$@"', "sh", *command]
    with subprocess.Popen([*command, "--logpath", directory / "mongod.log"], stdout=subprocess.DEVNULL) as server:
        try:
            with pymongo.MongoClient("127.0.0.1", port) as client:
                client.admin.command("ping")
            yield server
        finally:
            server.terminate()


@contextmanager
def start_isolated_fiftyone(max_open_files=None):
    with (
        tempfile.TemporaryDirectory(prefix="dualmem-") as directory,
        run_mongod(home := Path(directory), port := find_free_port(), max_open_files),
    ):
        (home / "plugins").mkdir()
        os.environ.update(
            FIFTYONE_DATABASE_URI=f"mongodb://127.0.0.1:{port}",
            FIFTYONE_DATABASE_NAME="isolated",
            FIFTYONE_PLUGINS_DIR=str(home / "plugins"),
            FIFTYONE_DO_NOT_TRACK="true",
            FIFTYONE_SHOW_PROGRESS_BARS="false",
            RAY_USAGE_STATS_ENABLED="0",
            RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",  # the loopback alone. Ray reads it once, when anything imports it
            DUALMEM_CACHE_DIR=str(home / "cache"),
        )
        try:
            yield home
        finally:
            from fiftyone.core.odm import database

            atexit.unregister(database._delete_non_persistent_datasets_if_allowed)
