from tests.io.storage.fixtures import gate, moto_server, s3, seaweed_server, short_waits_and_no_stores, site  # noqa: F401
