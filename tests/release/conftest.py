from tests.builds.conftest import make_fork  # noqa: F401
