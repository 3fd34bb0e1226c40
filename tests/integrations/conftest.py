import os

import pytest

os.environ.update(HF_DATASETS_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1")


@pytest.fixture(scope="session")
def pretrained(tmp_path_factory):
    """A folder with tiny models as `save_pretrained` leaves them."""
    from tests.integrations.zoo import save_tiny_models

    return save_tiny_models(tmp_path_factory.mktemp("pretrained"))
