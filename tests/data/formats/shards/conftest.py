from tests.io.storage.fixtures import moto_server, s3, short_waits_and_no_stores, site  # noqa: F401
