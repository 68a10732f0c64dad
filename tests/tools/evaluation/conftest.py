from tests.engine.sampling.fixtures import loaded_once, no_model, rig, run, seen  # noqa: F401
from tests.io.storage.fixtures import moto_server, s3  # noqa: F401
