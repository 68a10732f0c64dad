from tests.engine.cache.conftest import hunyuan, loaded, omniweaving

__all__ = ["hunyuan", "loaded", "omniweaving"]
