from tests.io.storage.fixtures import short_waits_and_no_stores, site  # noqa: F401
