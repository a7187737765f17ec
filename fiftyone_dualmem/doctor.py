"""Installation checks, and installation of MongoDB where FiftyOne could not download it."""

import shutil
import subprocess
import sys
from collections.abc import Callable, Iterator
from importlib.metadata import version
from pathlib import Path

from fiftyone_dualmem import __version__
from fiftyone_dualmem.core.errors import MissingPrerequisiteError, ResourceError
from fiftyone_dualmem.io.cache import get_default_path


def get_mongod_path() -> Path:
    """Return the only path at which FiftyOne looks for the mongod executable."""
    from fiftyone.constants import FIFTYONE_DB_BIN_DIR

    return Path(FIFTYONE_DB_BIN_DIR) / ("mongod.exe" if sys.platform == "win32" else "mongod")


def install_mongodb() -> str:
    """Symlink the mongod on the PATH, or else a conda-forge build, to `get_mongod_path()`."""
    if (link := get_mongod_path()).exists():
        return f"FiftyOne has a MongoDB: {link}"
    if sys.platform == "win32":  # symlinks need extra privileges there, and FiftyOne's wheel includes mongod
        raise MissingPrerequisiteError(
            f"{link} is missing.",
            hint="Run `pip install --force-reinstall --only-binary :all: fiftyone-db`, or set FIFTYONE_DATABASE_URI.",
        )
    if (executable := shutil.which("mongod")) is None:
        conda = next(filter(None, map(shutil.which, ("micromamba", "mamba", "conda"))), None)
        if conda is None:
            raise MissingPrerequisiteError(
                "FiftyOne could not download MongoDB, and none of mongod, micromamba, mamba and conda is on the PATH.",
                hint="Install one of them and run this command again, or set FIFTYONE_DATABASE_URI.",
            )
        prefix = Path(sys.prefix) / "mongodb"
        command = [
            conda,
            "create",
            "-y",
            "-q",
            "-p",
            str(prefix),
            "--override-channels",
            "-c",
            "conda-forge",
            "mongodb",
        ]
        if subprocess.run(command, check=False).returncode:
            raise ResourceError(f"Could not install MongoDB from conda-forge: `{' '.join(command)}` failed.")
        executable = str(prefix / "bin" / "mongod")
    try:
        link.parent.mkdir(parents=True, exist_ok=True)
        link.unlink(missing_ok=True)
        link.symlink_to(executable)
    except OSError as error:
        raise ResourceError(f"Cannot link {executable} to {link}: {error.strerror}.") from None
    return f"FiftyOne now uses {executable}"


def _check_packages() -> str:
    dependencies = ", ".join(f"{name} {version(name)}" for name in ("fiftyone", "torch", "open_clip_torch", "timm"))
    return f"fiftyone-dualmem {__version__}, {dependencies}"


def _check_database() -> str:
    import fiftyone as fo

    if not fo.config.database_uri and not get_mongod_path().exists():
        raise MissingPrerequisiteError(
            f"FiftyOne has no MongoDB: {get_mongod_path()} is missing.", hint="Run `dualmem doctor --install-mongodb`."
        )
    return f"MongoDB {fo.core.odm.get_db_client().server_info()['version']}"


def _check_device() -> str:
    from fiftyone_dualmem.models.encoders.loading import choose_device

    device, dtype = choose_device()
    return f"{device}, {str(dtype).removeprefix('torch.')}"


def _check_model() -> str:
    from fiftyone_dualmem.filtering.presets import get_preset
    from fiftyone_dualmem.models.encoders import get_critic
    from fiftyone_dualmem.models.encoders.loading import choose_device, load_encoder

    critic = get_critic(get_preset("default").critic)
    load_encoder(critic, *choose_device())
    return critic.model


def _check_cache() -> str:
    path = get_default_path()
    size = path.stat().st_size if path.exists() else 0
    return f"{path}, {size / 1e6:,.0f} MB"


def _check_plugin() -> str:
    from fiftyone_dualmem.plugin import check_plugin

    return check_plugin()


CHECKS: dict[str, Callable[[], str]] = {
    "packages": _check_packages,
    "database": _check_database,
    "plugin": _check_plugin,
    "device": _check_device,
    "model": _check_model,
    "cache": _check_cache,
}


def run_checks() -> Iterator[tuple[str, bool, str]]:
    """Yield (name, passed, message) for each check."""
    for name, check in CHECKS.items():
        try:
            yield name, True, check()
        except Exception as error:  # any exception is reported as a failed check
            yield name, False, str(error)
