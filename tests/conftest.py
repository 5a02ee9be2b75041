import gc
import os

import jax
import pytest
from hypothesis import HealthCheck, settings

# Half of the suite's time is code generation. XLA's own passes, which decide results, still run,
# and `make thorough` sets these back.
QUICK_CODE = (
    "--xla_backend_optimization_level=0",
    "--xla_cpu_parallel_codegen_split_count=1",
)
os.environ.setdefault("XLA_FLAGS", " ".join(QUICK_CODE))
jax.config.update("jax_num_cpu_devices", 4)
jax.config.update("jax_traceback_in_locations_limit", 0)
# Tracing makes many objects that live long, which the collector would walk again and again.
gc.set_threshold(200_000, 50, 50)

settings.register_profile(
    "quick",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=12,
    suppress_health_check=list(HealthCheck),
)
settings.register_profile("thorough", settings.get_profile("quick"), max_examples=48)
settings.load_profile("quick")


def pytest_configure(config):
    """Other processes and later runs take over what is compiled. `--cache-clear` forgets it."""
    options = {
        "jax_compilation_cache_dir": str(config.cache.mkdir("xla")),
        "jax_persistent_cache_min_compile_time_secs": 0,
    }
    for name, value in options.items():
        jax.config.update(name, value)
        os.environ[name.upper()] = str(value)


def pytest_sessionfinish():
    """Or pytest and Python would search all of JAX's caches for garbage, several times over."""
    gc.freeze()


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield


@pytest.fixture
def compilations():
    """A list that gains an entry whenever XLA compiles."""
    events = []

    def record(name, seconds, **_):
        if name.endswith("backend_compile_duration"):
            events.append(name)

    jax.monitoring.register_event_duration_secs_listener(record)
    yield events
    jax.monitoring.unregister_event_duration_listener(record)


@pytest.fixture(scope="class")
def default_branches():
    """Run the code that is meant for accelerators."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(jax.lax, "platform_dependent", lambda *args, cpu, default: default(*args))
        jax.clear_caches()
        yield
    jax.clear_caches()
