import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from fedlab.base import randomness
from fedlab.base.codec import pack, unpack
from fedlab.core import Tensors

PLAIN = (
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text() | st.binary()
)
TREES = st.recursive(
    PLAIN,
    lambda inner: st.lists(inner) | st.dictionaries(st.text() | st.integers(), inner),
    max_leaves=10,
)


@given(TREES)
def test_a_tree_survives_packing(tree):
    assert unpack(pack(tree)) == tree


def test_tensors_keep_their_type_shape_and_values():
    base = torch.arange(6.0).view(2, 3)
    tree = [
        base,
        base.T,
        base[1],
        torch.tensor(3),
        base.bfloat16(),
        base > 2,
        torch.zeros(0, 2),
        np.eye(2)[:, 0],
    ]
    torch.testing.assert_close(unpack(pack(tree)), tree, rtol=0, atol=0)
    assert isinstance(unpack(pack(Tensors(w=base))), Tensors)


def test_a_tensor_that_stands_twice_travels_once():
    tensor = torch.zeros(1000)
    assert len(pack([tensor, {"again": tensor}])) < 1.1 * tensor.nbytes


@given(st.binary(max_size=60))
def test_other_bytes_raise_value_error(content):
    with pytest.raises(ValueError):
        unpack(pack([torch.ones(3)])[:20] + content)


def test_bits_are_splitmix64():
    def reference(state):
        z = (state + 0x9E3779B97F4A7C15) % 2**64
        z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        z = (z ^ z >> 27) * 0x94D049BB133111EB % 2**64
        return z ^ z >> 31

    assert randomness.bits(np.array([0, 2**63], np.uint64), 0).tolist() == [
        reference(0),
        reference(2**63),
    ]


def test_streams_are_normal_and_unrelated():
    draws = randomness.normal(randomness.streams(0, "test", range(20)), 5001)
    assert stats.kstest(draws.ravel(), "norm").pvalue > 0.01
    assert np.abs(np.corrcoef(draws) - np.eye(20)).max() < 0.06
