from tests.state.conftest import in_an_empty_folder  # noqa: F401
