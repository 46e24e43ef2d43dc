from truetally.store.config import default_config


def test_the_default_config_follows_the_environment(monkeypatch):
    assert default_config().max_selections == 100
    for name, value in [("TRUETALLY_MAX_SELECTIONS", 7), ("truetally_max_selections", 8)]:
        with monkeypatch.context() as patch:
            patch.setenv(name, str(value))
            assert default_config().max_selections == value
    assert default_config().max_selections == 100
