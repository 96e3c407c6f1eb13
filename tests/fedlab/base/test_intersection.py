import pytest
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from hypothesis import given
from hypothesis import strategies as st

from fedlab.base.intersection import blind, canonical, match, reblind

A, B = bytes(range(32)), bytes(range(32, 64))
ids = st.lists(st.binary(max_size=1), unique=True, max_size=12)


@given(ids, ids)
def test_it_finds_the_intersection_in_one_order_for_both(first, second):
    (mine, my_order), (theirs, their_order) = blind(first, A), blind(second, B)
    my_tags, their_tags = reblind(mine, B), reblind(theirs, A)
    here, there = match(my_tags, their_tags)
    common = [first[at] for at in my_order[here]]
    assert sorted(common) == sorted({*first} & {*second})
    assert common == [second[at] for at in their_order[there]]
    assert match(their_tags, my_tags)[0].tolist() == there.tolist()


def test_what_is_sent_depends_on_the_secret_and_not_on_the_order_of_the_ids():
    names = [b"%d" % number for number in range(20)]
    sent = blind(names, A)[0]
    assert sent == blind(names[::-1], A)[0]
    assert not len(match(sent, blind(names, B)[0])[0])
    assert blind(names, A)[1].tolist() != blind(names, B)[1].tolist()


def test_a_tag_is_the_x25519_of_another_library():
    point = blind([b"x"], A)[0]
    expected = X25519PrivateKey.from_private_bytes(B).exchange(
        X25519PublicKey.from_public_bytes(point)
    )
    assert reblind(point, B) == expected


@pytest.mark.parametrize("blinded", [bytes(32), bytes(range(33))])
def test_a_malformed_list_is_refused(blinded):
    with pytest.raises(ValueError):
        reblind(blinded, A)


def test_letter_case_and_unicode_form_do_not_count():
    assert canonical("JOSE\u0301") == canonical("jos\u00e9") != canonical("jose")
