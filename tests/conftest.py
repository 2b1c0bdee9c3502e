import os

from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=60,
    suppress_health_check=list(HealthCheck),
)
settings.register_profile(
    "long",
    settings.get_profile("seeded"),
    derandomize=False,
    max_examples=int(os.environ.get("EXAMPLES", 2000)),
)
settings.load_profile("seeded")

# Keep the developer's own settings and HTTP proxies out of the tests.
for name in list(os.environ):
    if name.startswith("DEVROLE_") or name.upper().endswith("_PROXY"):
        del os.environ[name]

# The CLI's output depends on this, and a pytest-xdist worker can inherit any value.
os.environ["COLUMNS"] = "100"
