from tests.sampling.fixtures import loaded_once, no_model, rig, run, seen  # noqa: F401
from tests.storage.fixtures import moto_server, s3  # noqa: F401
