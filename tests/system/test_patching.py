import pytest

from shardbench.system.patching import replaced


class Base:
    @staticmethod
    def inherited():
        return "base"


class Owner(Base):
    @property
    def own(self):
        return "own"


@pytest.mark.parametrize(
    ("owner", "name"), [(Owner, "own"), (Owner, "inherited"), (Owner(), "inherited")]
)
def test_the_owner_is_as_before_even_after_an_error(owner, name):
    def fail_inside():
        with replaced(owner, name, 7):
            raise KeyError(getattr(owner, name))

    before = dict(vars(owner))
    with pytest.raises(KeyError, match="7"):
        fail_inside()
    assert dict(vars(owner)) == before


def test_a_name_that_is_gone_is_an_error():
    with pytest.raises(AttributeError, match="gone"), replaced(Owner, "gone", 7):
        pass
