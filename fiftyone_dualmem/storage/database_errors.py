"""Translation of MongoDB's availability errors into errors with a hint."""

from collections.abc import Iterator
from contextlib import contextmanager

from fiftyone.core.config import FiftyOneConfigError
from pymongo.errors import BulkWriteError, ConnectionFailure, OperationFailure, PyMongoError

from fiftyone_dualmem.core.errors import ResourceError

_SHUTDOWN_CODES = {91, 189, 11600, 11602}  # the server shuts down or steps down
_DISK_FULL_CODES = {14031}


class DatabaseUnavailableError(ResourceError):
    """The database is unreachable, or its disk is full."""


def translate_database_error(error: BaseException) -> DatabaseUnavailableError | None:
    """Return the equivalent `DatabaseUnavailableError`, or None if `error` has another cause."""
    if isinstance(error, DatabaseUnavailableError):
        return error
    cause = error
    while not isinstance(cause, PyMongoError) and (inner_error := cause.__cause__ or cause.__context__):
        cause = inner_error  # FiftyOne and MongoEngine wrap the driver's errors
    codes = {cause.code} if isinstance(cause, OperationFailure) else set()
    if isinstance(cause, BulkWriteError):
        codes |= {write_error["code"] for write_error in cause.details["writeErrors"]}
    is_unreachable = isinstance(cause, ConnectionFailure) or isinstance(error, FiftyOneConfigError)
    if not is_unreachable and codes.isdisjoint(_SHUTDOWN_CODES | _DISK_FULL_CODES):
        return None
    return DatabaseUnavailableError(
        f"FiftyOne's database is not available ({str(error).partition(' (')[0]:.200}).",
        hint="Check that it is running, with `dualmem doctor`, and that its disk is not full. Then rerun to resume.",
    )


@contextmanager
def translate_database_errors() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if (translated := translate_database_error(error)) is None:
            raise
        raise translated from None
