from tests.promises.surface import listed, present


def test_no_public_name_has_gone():
    assert sorted(listed() - present()) == [], "programs use these, so keep them working"


def test_every_public_name_is_listed():
    assert sorted(present() - listed()) == [], "if these are meant to be public, run python -m tests.promises.surface"
