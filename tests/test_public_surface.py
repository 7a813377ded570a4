from tests.public_surface import SNAPSHOT, surface


def test_the_public_surface_is_that_of_the_snapshot():
    promised, found = set(SNAPSHOT.read_text("utf-8").splitlines()), set(surface())
    assert sorted(promised - found) == [], "users' programs rely on these: they may only grow"
    assert sorted(found - promised) == [], "to promise these too: python -m tests.public_surface"
