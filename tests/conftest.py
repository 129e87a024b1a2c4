"""Settings for every layer of tests. docs/development.md describes the layers."""

from hypothesis import HealthCheck, settings

pytest_plugins = ["tests.lab.skips", "tests.lab.fixtures", "tests.lab.schedule"]

settings.register_profile(
    "seeded", derandomize=True, deadline=None, suppress_health_check=[HealthCheck.too_slow]
)
settings.load_profile("seeded")
