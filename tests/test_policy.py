from dataclasses import FrozenInstanceError, replace

import pytest

from devrole_middleware import Policy


@pytest.mark.parametrize("name", ["alternate", "alternat"])
def test_policy_rejects_attribute_assignment(name):
    with pytest.raises(FrozenInstanceError):
        setattr(Policy(), name, True)


def test_policy_equals_a_copy_with_the_same_fields():
    copy = replace(Policy("inline"), repairs=["user-first"])
    assert copy == Policy("inline", repairs={"user-first"})


def test_policy_str_lists_placement_and_requirements():
    policy = Policy(
        "inline",
        system_role=False,
        alternate=True,
        stored=False,
        repairs=["item-types", "user-first"],
    )
    expected = "inline, no system role, alternate, not stored, user-first, item-types"
    assert (str(policy), str(Policy())) == (expected, "hoist")
