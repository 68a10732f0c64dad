from tests.engine.sampling.fixtures import loaded_once, no_model, rig, run, seen  # noqa: F401
